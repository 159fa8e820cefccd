"""Lightning's names for strategies and precisions, where they are not Abreast's."""

_PRECISIONS = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true", "64": "64-true", "None": "32-true"}
_STRATEGIES = {
    "ddp_notebook": "ddp_spawn",
    "ddp_fork": "ddp_spawn",
    "ddp_cpu": "ddp_spawn",
    **{
        f"ddp_{start}_find_unused_parameters_{flag}": "ddp_spawn"
        for start in ("spawn", "fork", "notebook")
        for flag in ("true", "false")
    },
    "ddp_sharded_spawn": "ddp_sharded",
    "deepspeed": "deepspeed_stage_2",
    "fsdp_native": "fsdp",
    "single_device": "single",
    "single_xla": "xla",
    "single_tpu": "xla",
    "tpu_spawn": "xla",
}


def precision_named(given: object) -> str:
    return _PRECISIONS.get(str(given), str(given))


def strategy_named(given: str) -> str:
    return _STRATEGIES.get(given, given)


def devices_named(given: object) -> object:
    """Lightning also takes indices as one string, such as "0,2"."""
    if isinstance(given, str) and "," in given:
        return [int(part) for part in given.split(",") if part.strip().isdecimal()]
    return given
