"""Where in the user's code an equation came from."""

import os

from jax._src import source_info_util, traceback_util

from cliffless.compat.jaxprs import Eqn

_PASS_THROUGH = os.path.join(os.path.dirname(__file__), "tags.py")
source_info_util.register_exclusion(_PASS_THROUGH)
traceback_util.register_exclusion(_PASS_THROUGH)


def call_stack(eqn: Eqn) -> list[tuple[str, int]]:
    """The user's frames as (file, line), outermost first."""
    frames = source_info_util.user_frames(eqn.source_info.traceback)
    return [(frame.file_name, frame.start_line) for frame in frames][::-1]
