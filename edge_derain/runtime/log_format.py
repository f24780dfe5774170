"""The format of log messages on the command line."""

import logging


class CommandLineFormatter(logging.Formatter):
    """Formats a record as its message alone, with the prefix "warning: " for a warning."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        return prefix + super().format(record)


def add_stderr_handler() -> logging.Handler:
    """Send the package's messages of level INFO and above to stderr, and return the handler."""
    logger, handler = logging.getLogger("edge_derain"), logging.StreamHandler()
    handler.setFormatter(CommandLineFormatter())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    return handler
