"""An executor for vLLM whose steps run on a simulated GPU. The interface is internal, so vLLM's version is pinned."""

from concurrent.futures import Future
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

from .simulated_gpu import work

# These made-up times are for the stock clock. Every step reads the weights, which is most of a decode and which no
# clock slows. Each token in the step is computed, which is most of a prefill.
WEIGHTS_SECONDS = 0.018
LAUNCH_SECONDS = 0.004
TOKEN_SECONDS = 0.0001
CACHE_BLOCKS = 8192
# Every answer repeats the token " word", so an answer that is sent back in a prompt has the same tokens.
WORD = 2229


class SimulatedGpuExecutor(Executor):
    def _init_executor(self) -> None:
        self.layer = FullAttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=64, dtype=torch.float16
        )
        self.prompt_lengths: dict[str, int] = {}

    def get_kv_cache_specs(self) -> list[dict[str, FullAttentionSpec]]:
        return [{"layer": self.layer}]

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [["LBNHC"]]

    def determine_available_memory(self) -> list[int]:
        return [CACHE_BLOCKS * self.layer.page_size_bytes]

    @property
    def supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def compile_or_warm_up_model(self) -> None:
        pass

    def check_health(self) -> None:
        pass

    def collective_rpc(self, *_: Any, **__: Any) -> list[None]:
        """Answers for the one worker, which has nothing to set up."""
        return [None]

    def execute_model(self, step: SchedulerOutput, non_block: bool = False) -> Any:
        output = self.run(step)
        future: Future[ModelRunnerOutput] = Future()
        future.set_result(output)
        return future if non_block else output

    def run(self, step: SchedulerOutput) -> ModelRunnerOutput:
        for request in step.finished_req_ids:
            self.prompt_lengths.pop(request, None)
        # A request gets a token from the step that computes the last of the tokens that it has so far.
        uncomputed = {}
        for new in step.scheduled_new_reqs:
            self.prompt_lengths[new.req_id] = len(new.prompt_token_ids)
            uncomputed[new.req_id] = len(new.prompt_token_ids) - new.num_computed_tokens
        old = step.scheduled_cached_reqs
        for request, computed, generated in zip(
            old.req_ids, old.num_computed_tokens, old.num_output_tokens, strict=True
        ):
            uncomputed[request] = self.prompt_lengths[request] + generated - computed
        scheduled = step.num_scheduled_tokens
        if scheduled:
            work(LAUNCH_SECONDS + TOKEN_SECONDS * step.total_num_scheduled_tokens, WEIGHTS_SECONDS)
        return ModelRunnerOutput(
            req_ids=list(scheduled),
            req_id_to_index={request: index for index, request in enumerate(scheduled)},
            sampled_token_ids=[[WORD] if count >= uncomputed[request] else [] for request, count in scheduled.items()],
        )
