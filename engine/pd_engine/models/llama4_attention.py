"""Llama 4's attention. Most layers rotate and see one chunk, and the others see everything."""

from pd_engine.checkpoint.options import Options
from pd_engine.layers.attention import Attention, Temperature
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.partition import Partition
from pd_engine.models.smollm3 import rotating_layers
from pd_engine.models.windows import Windows, chunked_window


class Llama4Attention:
    """Its family needs `interleaved_rotation`, and `CHUNKED` among its `layer_types`."""

    def __init__(self, options: Options) -> None:
        self._rotates = rotating_layers(options)
        self._windows = Windows(options, chunked_window(options, 8192), self._rotates)
        self._bias = options.get("attention_bias", bool, False)
        self._normalizes = options.get("use_qk_norm", bool, True)
        self._temperature = None
        # The first published configs have the number 4 here, which counts as true.
        key = "attn_temperature_tuning"
        if options.get(key, int if type(options.fields.get(key)) is int else bool, True):
            growth = options.get("attn_scale", float, 0.1)
            if growth < 0:
                raise options.refusal("attn_scale", "is invalid: it must be 0 or more")
            self._temperature = Temperature(options.positive("floor_scale", float, 8192), growth)

    def layer(self, name: str, number: int, config: LayerConfig, partition: Partition) -> Attention:
        rotates = self._rotates(number)
        return Attention(
            name,
            config,
            partition,
            qkv_bias=self._bias,
            output_bias=self._bias,
            rotates=rotates,
            normalizes_rotated=rotates and self._normalizes,
            window=self._windows.of(number),
            temperature=None if rotates else self._temperature,
        )
