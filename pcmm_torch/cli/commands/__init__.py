"""One module for each command of `pcmm`, found by name. A leading underscore hides a module.

Each has `SUMMARY`, `EXAMPLES`, `add_arguments(parser)` and `run(options)`, which may return an exit
status. Its docstring is the description in `--help`. All are imported to build the parser, so they
import what is heavy inside `run`.
"""
