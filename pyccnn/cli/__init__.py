"""The `pyccnn` command."""

import sys
from collections.abc import Sequence

from pyccnn.cli.parser import build_parser
from pyccnn.errors import DataError, Error


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else in `sys.argv`.

    Returns:
        The exit code: 0, 1 on an error, or 130 on Ctrl-C.

    Raises:
        SystemExit: With code 2 on invalid usage.
    """
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except BrokenPipeError:
        return 1  # The reader, such as `head`, closed the pipe.
    except (Error, OSError) as error:
        print(f"pyccnn: {error}", file=sys.stderr)
        if isinstance(error, DataError) and (option := error.table_option):
            print(f"On the command line, {option}= is --set data.{option}=VALUE.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
