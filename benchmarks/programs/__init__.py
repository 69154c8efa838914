"""Every benchmark program. Add a module for each kind of cliff, and list it here."""

from benchmarks.programs import arrays, general, loops, no_cliff, rolling, selection, slices

_MODULES = loops, rolling, general, selection, slices, arrays, no_cliff
PROGRAMS = {program.name: program for module in _MODULES for program in module.PROGRAMS}
