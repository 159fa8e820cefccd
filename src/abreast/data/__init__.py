"""Sharding a user's loader over the ranks."""

from abreast.data.declared import same_on_all_ranks, split_by_user

__all__ = ["same_on_all_ranks", "split_by_user"]
