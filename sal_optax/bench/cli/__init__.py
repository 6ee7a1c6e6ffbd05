"""The entry point of the `sal-optax` command."""

import sys
from collections.abc import Sequence

SIGINT_EXIT_STATUS = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. It is installed even without the `bench` extra."""
    try:
        from sal_optax.bench.cli import parser

        parser.run_command(sys.argv[1:] if arguments is None else arguments)
    except ModuleNotFoundError as error:
        sys.exit(
            f"sal-optax: {error}. Install the extra: pip install 'sal-optax[bench]', "
            "or 'sal-optax[pretrained]' for `bench pretrained`."
        )
    except KeyboardInterrupt:
        print("sal-optax: interrupted.", file=sys.stderr)
        sys.exit(SIGINT_EXIT_STATUS)
