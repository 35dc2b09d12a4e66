"""Builds transformers' vision tower and projector from a published checkpoint, and encodes pixels with them."""

import json
import re
from pathlib import Path

import torch
import transformers
from transformers.models.minimax_m3_vl import configuration_minimax_m3_vl as configuration
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as modeling
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from reference.weights import read_modules

SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size", "layer_norm_eps"]
MERGING = ["spatial_merge_size", "temporal_patch_size"]
RENAMES = [
    (r"^vision_tower\.vision_model\.(encoder\.)?", "tower."),
    (r"\.patch_embedding$", ".proj"),
    (r"^multi_modal_projector\.", "projector."),
    (r"^patch_merge_mlp\.", "projector.merge_"),
]


class Tower:
    """Encodes one segment at a time, since transformers does not cut a video into segments."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        published = json.loads((folder / "config.json").read_text())
        vision = published["vision_config"]
        config = configuration.MiniMaxM3VLConfig(
            text_config={"hidden_size": published.get("text_config", published)["hidden_size"]},
            vision_config={key: vision[key] for key in SIZES}
            | {key: vision["img_token_compression_config"][key] for key in MERGING},
            projector_hidden_size=published["projector_hidden_size"],
        )
        self._config = config.vision_config
        self._config.rope_parameters["rope_theta"] = vision["rope_theta"]
        self._config._attn_implementation = "sdpa"
        self.parts = torch.nn.ModuleDict(
            {
                "tower": modeling.MiniMaxM3VLVisionModel(self._config),
                "projector": modeling.MiniMaxM3VLMultiModalProjector(config),
            }
        )
        state: dict[str, torch.Tensor] = {}
        for module, tensors in read_modules(folder).items():
            renamed = module
            for pattern, replacement in RENAMES:
                renamed = re.sub(pattern, replacement, renamed)
            if renamed != module:
                state |= {f"{renamed}.{leaf}": tensor.to(dtype) for leaf, tensor in tensors.items()}
        self.parts.load_state_dict(state, assign=True)
        self.parts.eval()

        settings = folder / "preprocessor_config.json"
        pixels = json.loads(settings.read_text()) if settings.exists() else {}
        self._mean = torch.tensor(pixels.get("image_mean", OPENAI_CLIP_MEAN))
        self._deviation = torch.tensor(pixels.get("image_std", OPENAI_CLIP_STD))
        self._require_columns_to_matter()

    @torch.no_grad()
    def encode(self, frames: torch.Tensor) -> torch.Tensor:
        """Takes bytes as [frames, height, width, 3], and returns the prompt's rows."""
        side, merge, group = self._config.patch_size, self._config.spatial_merge_size, self._config.temporal_patch_size
        frames = torch.cat([frames, *[frames[-1:]] * (-len(frames) % group)])
        grid = [len(frames) // group, frames.shape[1] // side, frames.shape[2] // side]
        values = (frames / 255 - self._mean) / self._deviation
        values = values.view(grid[0], group, grid[1] // merge, merge, side, grid[2] // merge, merge, side, 3)
        patches = values.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * group * side * side)
        encoded = self.parts["tower"](patches, torch.tensor([grid])).last_hidden_state
        rows: torch.Tensor = self.parts["projector"](encoded.squeeze(0))
        return rows

    def _require_columns_to_matter(self) -> None:
        """transformers 5.17.0 leaves a patch's column out of RoPE: moving squares along only moves their rows."""
        side = self._config.patch_size * self._config.spatial_merge_size
        image = torch.randint(256, (1, side, 8 * side, 3), generator=torch.Generator().manual_seed(0))
        rows, rolled = self.encode(image).float(), self.encode(image.roll(3 * side, 2)).float()
        if self.parts["tower"].dtype == torch.float32 and torch.allclose(rows.roll(3, 0), rolled, atol=1e-4):
            raise RuntimeError(
                f"the vision RoPE of transformers {transformers.__version__} is wrong; use the pinned one"
            )
