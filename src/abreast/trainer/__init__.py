"""The Trainer: a Session's client, which runs a Module and its callbacks."""


def __getattr__(name: str) -> object:
    if name != "Trainer":
        raise AttributeError(name)
    from abreast.trainer.trainer import Trainer

    return Trainer
