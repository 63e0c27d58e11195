"""wav2vec2's feature extractor, seven convolutions and a GroupNorm, in integers on the TOSA reference model.

Needs the `ethos-u` extra and `transformers`, and downloads facebook/wav2vec2-base-960h.
"""

import torch
from demo import fold_and_unfold, sqnr
from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from transformers import Wav2Vec2Model

import qpasses as qp


def voiced(samples=4000):
    """A quarter of a second of a synthetic vowel at 16 kHz, normalized as the model's processor does."""
    time, harmonics = torch.arange(samples) / 16_000, torch.arange(1, 21)[:, None]
    phases = 2 * torch.pi * ((90 + 160 * torch.rand(())) * harmonics * time + torch.rand(20, 1))
    wave = (torch.rand(20, 1) / harmonics * phases.sin()).sum(0) + 0.02 * torch.randn(samples)
    return ((wave - wave.mean()) / wave.std())[None]


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h").feature_extractor.eval()
    calibration, x = [voiced() for _ in range(16)], voiced()
    expected = model(x)

    for scheme in ("a8w8", "a16w8"):
        print(f"\n{scheme}:")
        quantized = qp.quantize(model, calibration, "tosa", scheme=scheme)  # This decomposes the norm too.
        lowered = to_edge_transform_and_lower(
            fold_and_unfold(quantized, x, "tosa"),
            partitioner=[TOSAPartitioner(TosaCompileSpec("TOSA-1.0+INT+int16"))],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        with TosaReferenceModelDispatch():
            actual = lowered.exported_program().module()(x)
        print(f"SQNR as a Q/DQ graph: {sqnr(expected, quantized(x)):.1f} dB")
        print(f"SQNR in integer execution: {sqnr(expected, actual):.1f} dB")

    scale = float(expected.abs().max()) / 127
    packed = qp.kernels.quantize(expected, scale, 0, layout="4W4C")
    print(f"\nThe features, {list(packed.shape)}, packed as {packed.layout}: {packed.data.numel()} bytes")
    print(f"SQNR once dequantized: {sqnr(expected, qp.kernels.dequantize(packed, scale, 0)):.1f} dB")


if __name__ == "__main__":
    main()
