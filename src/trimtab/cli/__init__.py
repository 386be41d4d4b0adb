"""The command line, with one module for each command.

Modules that import numpy or msgspec are imported lazily. This keeps `--help` fast, and lets `main` set the thread
limits before numpy is loaded.
"""
