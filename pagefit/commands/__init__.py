"""The subcommands beside `serve`. Each returns its exit status."""
