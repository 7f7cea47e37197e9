"""The parts of prepare.py: documents are read, encoded, and written as shards."""


class BadInputError(Exception):
    """Its message is one line for the user."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
