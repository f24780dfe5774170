"""`python -m edge_derain`, which is also how `torchrun` starts it."""

from edge_derain.cli.main import main

if __name__ == "__main__":  # the processes that `bench` starts may import this file again
    raise SystemExit(main())
