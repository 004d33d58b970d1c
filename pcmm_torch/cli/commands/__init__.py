"""One module for each command of `pcmm`, found by name. A leading underscore hides a module.

Each has `SUMMARY`, `EXAMPLES`, `add_arguments(parser)` and `run(options)`, which may return an exit
status. Its docstring is the description in `--help`. All are imported for `pcmm --help`, so they
import what is heavy inside `run`. One whose runs are short lists those modules in `NEEDS`, relative
to `cli`, to have them imported at less cost.
"""
