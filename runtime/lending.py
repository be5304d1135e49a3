"""Has moved."""

from typing import Any

from . import user_instances as new
from .user_instances import id_of_instance, is_batch, is_instance, width_of  # noqa: F401

is_lent, lender_id, lent_instance = new.is_instance_name, new.id_in_name, new.user_instance
lending, borrow = new.using_instance, new.require_user_instance


def lending_as(name: str, env: Any) -> Any:
    return new.using_instance(env, name)
