"""Stage 3's all-gathers, negotiated so that ranks need not run the same layers.

A rank that does not need an all-gather still joins in, and drops the result. Idle ranks, skipped batches, branches and
`generate` then need no filler passes.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

from abreast.distributed.communicator import Communicator
from abreast.parallel.negotiator import CollectiveNegotiator, let_generate_run_alone
from abreast.parallel.requests import ORDER_MAX, Decision, Kind, Request
from abreast.utils.patching import Patches
from abreast.utils.spans import span

# Which of DeepSpeed's methods, the parameters' places in the model, and the method's options.
_Gather = tuple[str, list[int], dict[str, Any]]


@span("purpose", "a gather of sharded weights")
class ServedGathers:
    def __init__(
        self, module: nn.Module, comm: Communicator, negotiator: CollectiveNegotiator, patches: Patches
    ) -> None:
        self._comm = comm
        self._negotiator = negotiator
        self._parameters: list[Any] = list(module.parameters())
        self._places = {parameter: place for place, parameter in enumerate(self._parameters)}
        self._serving = False
        # Every gather that the ranks have made, since a static schedule gives only its request.
        self._known: dict[Request, _Gather] = {}
        for parameter in self._parameters:
            patches.wrap(parameter, "all_gather", partial(self._gather, parameter))
            patches.wrap(parameter, "all_gather_coalesced", self._gather_coalesced)
        negotiator.servers[Kind.GATHER_WEIGHTS] = self._serve
        let_generate_run_alone(module, patches)

    def _gather(self, parameter: Any, gather: Callable[..., Any], param_list: Any = None, **options: Any) -> Any:
        wanted = [parameter] if param_list is None else param_list
        self._announce("all_gather", [p for p in wanted if p.ds_status == ZeroParamStatus.NOT_AVAILABLE], {})
        return gather(param_list, **options)

    def _gather_coalesced(self, gather: Callable[..., Any], params: Any, **options: Any) -> Any:
        params = sorted(params, key=lambda parameter: parameter.ds_id)
        self._announce("all_gather_coalesced", params, options)
        return gather(params, **options)

    def _announce(self, method: str, parameters: list[Any], options: dict[str, Any]) -> None:
        if self._serving or not parameters:
            return
        gather = method, [self._places[parameter] for parameter in parameters], options
        request = Request(Kind.GATHER_WEIGHTS, zlib.crc32(repr(gather).encode()) & ORDER_MAX, gather[1][0])
        decision = self._negotiator.negotiate(request)
        self._known[request] = gather
        if decision.anyone_finished or decision.rival != request:
            self._comm.all_gather_object(gather)

    def _serve(self, decision: Decision) -> None:
        if not decision.is_scheduled:
            requests: list[_Gather | None] = self._comm.all_gather_object(None)
            self._known[decision.request] = next(each for each in requests if each is not None)
        method, places, options = self._known[decision.request]
        parameters = [self._parameters[place] for place in places]
        # This rank may be in the middle of using them, or of gathering them for itself.
        before = [(parameter.data, parameter.ds_status) for parameter in parameters]
        self._serving = True
        try:
            for parameter in parameters:
                parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
            handle = getattr(parameters[0], method)(parameters, **options)
            if method == "all_gather_coalesced":
                handle.wait()
        finally:
            self._serving = False
            for parameter, (data, status) in zip(parameters, before, strict=True):
                parameter.data, parameter.ds_status = data, status
