"""Keep libraries' chatter out of the processes that Troupe owns."""

import os
import sys
import warnings
from typing import Any


def quieten_libraries() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if not sys.warnoptions:
        show = warnings.showwarning

        def show_unless_a_librarys(message: Any, category: Any, filename: str, *rest: Any) -> None:
            if "-packages" not in filename and not filename.startswith(("<frozen", os.path.dirname(os.__file__))):
                show(message, category, filename, *rest)

        warnings.showwarning = show_unless_a_librarys  # type: ignore[assignment]
