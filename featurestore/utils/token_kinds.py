"""The kind of a token, by which two sets of read points are compared."""


def token_kind(token: str) -> str:
    last = token.strip()[-1:]
    return (
        "digits"
        if last.isdigit()
        else "words"
        if last.isalpha()
        else "punctuation"
        if last
        else "white space"
    )
