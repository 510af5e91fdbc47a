"""Lines of other tools' logs, as lm-eval 0.4 and vLLM write them."""


def lm_eval_sample(doc_id, prompt, response, target, filter_name="none", **metrics):
    return {
        "doc_id": doc_id,
        "doc": {"topic": "sums", "system": "metric", "nested": {"a": 1}},
        "target": str(target),
        "arguments": {"gen_args_0": {"arg_0": prompt, "arg_1": {"until": ["\n\n"], "do_sample": False}}},
        "resps": [response if isinstance(response, list) else [response]],
        "filtered_resps": ["[invalid]"],
        "filter": filter_name,
        "metrics": list(metrics),
        "doc_hash": f"{doc_id:x}".ljust(64, "z"),
        **metrics,
    }


def batch_request(custom_id, question, body=(), **more):
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    body = {"model": "org/writer", "messages": messages, **dict(body)}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body, **more}


def batch_output(custom_id, *replies, finish_reason="stop"):
    """With no replies, the request failed."""
    if not replies:
        return {
            "id": "b",
            "custom_id": custom_id,
            "response": {"status_code": 400},
            "error": {"message": "no"},
        }
    messages = [reply if isinstance(reply, dict) else {"content": reply} for reply in replies]
    choices = [
        {
            "index": at,
            "message": {"role": "assistant", "tool_calls": [], **message},
            "finish_reason": finish_reason,
        }
        for at, message in enumerate(messages)
    ]
    response = {"status_code": 200, "body": {"model": "org/writer", "choices": choices}}
    return {"id": "b", "custom_id": custom_id, "response": response, "error": None}
