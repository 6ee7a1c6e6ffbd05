"""What each subcommand measures, as jobs for `bench.runner`."""
