"""`nerv-jax forward`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from nerv_jax.errors import UsageError, check_choice
from nerv_jax.files.commands import Typed

_TRUTH = {"": True, "true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Command(TyperCommand):
    """Also takes Kaldi's spellings: `--flag=true`, `--flag=false`, and `_` for `-` in names."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {name for own in self.params if getattr(own, "is_flag", 0) for name in own.opts}
        plain: list[str] = []
        for argument in args:
            if not (found := re.fullmatch(r"(--[\w-]+)(=(.*))?", argument, re.DOTALL)):
                plain.append(argument)
            elif (name := found[1].replace("_", "-")) not in flags:
                plain.append(name + (found[2] or ""))
            elif (truth := _TRUTH.get((found[3] or "").lower())) is None:
                raise UsageError(f"{name} is true or false, not {found[3]!r}.")
            else:
                plain = [earlier for earlier in plain if earlier != name] + [name] * truth
        return super().parse_args(ctx, plain)


def forward(
    model: Annotated[Path, Argument(help="A TNet or Kaldi nnet1 model, or a checkpoint.")],
    features: Annotated[
        str, Argument(metavar="INPUT", help="ark:FILE, scp:FILE, 'ark:COMMAND |', HTK or NumPy.")
    ],
    out: Annotated[
        str,
        Argument(
            metavar="OUTPUT",
            help="ark:FILE, ark,t:-, ark,scp:ARK,SCP, .npy, .npz, an HTK file, or FOLDER/ of them.",
        ),
    ],
    *,
    feature_transform: Annotated[str, Option(metavar="FILE", help="A network to run first.")] = "",
    no_softmax: Annotated[bool, Option("--no-softmax", help="Drop a final softmax.")] = False,
    apply_log: Annotated[bool, Option("--apply-log", help="Give ln(y + 1e-20).")] = False,
    class_frame_counts: Annotated[
        str, Option(metavar="FILE", help="Subtract the log priors of these counts.")
    ] = "",
    prior_scale: Annotated[float, Option(help="The factor on the log priors.")] = 1.0,
    prior_floor: Annotated[float, Option(help="Disable classes with a lower prior.")] = 1e-10,
    start_frm_ext: Annotated[int, Option(help="Frames of context before an utterance.")] = 0,
    end_frm_ext: Annotated[int, Option(help="Frames of context after it.")] = 0,
    log_posterior: Annotated[bool, Option("--log-posterior", help="Give ln y.")] = False,
    gmm_bypass: Annotated[bool, Option("--gmm-bypass", help="Give sqrt(-2 ln y).")] = False,
    use_gpu: Annotated[
        str, Option(metavar="yes|no|optional", help="With no, stay on the CPU.")
    ] = "optional",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace OUTPUT. An ark: specifier always does.")
    ] = False,
    allow_commands: Annotated[
        bool, Option("--allow-commands", help="Also run the commands inside script files.")
    ] = False,
) -> None:
    """Run features through a model, in place of nnet-forward or TFeaCat."""
    check_choice("value of --use-gpu", use_gpu, ("yes", "no", "optional", "wait"))
    import jax

    from nerv_jax.toolkits.speech.forward import forward

    with jax.default_device("cpu" if use_gpu == "no" else None):
        forward(
            model,
            Typed(features),
            Typed(out),
            feature_transform=feature_transform or None,
            no_softmax=no_softmax,
            apply_log=apply_log,
            class_frame_counts=class_frame_counts or None,
            prior_scale=prior_scale,
            prior_floor=prior_floor,
            start_frm_ext=start_frm_ext,
            end_frm_ext=end_frm_ext,
            log_posterior=log_posterior,
            gmm_bypass=gmm_bypass,
            overwrite=overwrite,
            allow_commands=allow_commands,
        )
