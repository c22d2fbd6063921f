"""The part of a model that lives in the server process: its tokenizer, template and defaults."""

from functools import cached_property
from pathlib import Path

from llm_core.settings.table import SECRET_SETTINGS
from llm_runtime.engines import import_engine_package
from llm_runtime.engines.interface import EngineConfig, EngineInfo, OutputParserFactory
from llm_runtime.engines.pool import WorkerPool
from llm_runtime.metrics import RuntimeMetrics
from llm_runtime.model.fingerprint import compute_resume_fingerprint
from llm_runtime.model.lora_buffers import LoraPlan
from llm_runtime.model.model_files import ModelFiles
from llm_runtime.model.sampling_defaults import load_sampling_defaults
from llm_runtime.model.served_model import ServedModel
from llm_runtime.output_processing.detokenizer import Vocabulary
from llm_runtime.prompts.prompt_builder import load_prompt_builder


class ModelFrontend:
    """Construction and the cached properties block, so call them in a thread first."""

    def __init__(self, files: ModelFiles) -> None:
        settings = files.settings
        self.files = files
        self.prompt_builder = load_prompt_builder(
            files.tokenizer_directory,
            model_id=settings.model_id or Path(files.base_source).name,
            template=settings.conv_template,
            trust_remote_code=settings.trust_remote_code,
            model_path=files.base_source,
            base_directory=files.base_directory,
        )
        self.sampling_defaults = load_sampling_defaults(files)
        self._vocabulary = Vocabulary(self.prompt_builder.tokenizer)

    @cached_property
    def parser_factory(self) -> OutputParserFactory | None:
        engine = import_engine_package(self.files.settings.engine)
        return engine.create_parser_factory(self.files.settings, self.prompt_builder)

    @cached_property
    def resume_fingerprint(self) -> str:
        return compute_resume_fingerprint(self.files, self.prompt_builder.template_source)

    def build_engine_config(
        self, tensor_parallel_size: int, lora_plan: LoraPlan | None = None
    ) -> EngineConfig:
        files = self.files
        settings = files.settings.model_dump(mode="json", exclude=SECRET_SETTINGS)
        adapters = {name: adapter.path for name, adapter in files.adapters.items()}
        if lora_plan and lora_plan.buffers.rank:
            settings["max_lora_rank"] = lora_plan.buffers.rank
            adapters |= lora_plan.adapters
        return EngineConfig(
            settings=settings,
            model_directory=str(files.base_directory),
            tokenizer_directory=str(files.tokenizer_directory),
            chat_template=self.prompt_builder.template_source,
            adapters=adapters,
            preloads_adapters=not files.settings.adapters_file,
            tensor_parallel_size=tensor_parallel_size,
        )

    def create_served_model(
        self, engine_info: EngineInfo, pool: WorkerPool, metrics: RuntimeMetrics
    ) -> ServedModel:
        return ServedModel(
            self.files,
            engine_info,
            self.prompt_builder,
            self._vocabulary,
            self.parser_factory,
            pool,
            metrics,
            self.resume_fingerprint,
            self.sampling_defaults,
        )
