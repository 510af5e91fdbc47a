"""The logs of other tools: Inspect's, lm-evaluation-harness's, and OpenAI's batch files."""
