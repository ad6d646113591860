"""Runs of the torch classes that once found a fault: the setup, the seed of the values, and the moves."""

from .setups import Setup

RARE_RUNS = {
    "edits of 8-bit state between reloads": (
        Setup("adam", "8bit"),
        0,
        """
        step abc; edit a; step ab; reload file; edit a; remember a; step a masked; reload distributed; edit a;
        reload flattened; step abc in_parts; roll_back a; reindex a; edit a; reload pickle; edit b; step abc
        """,
    ),
    "a mask on Rprop after an empty checkpoint": (
        Setup("rprop", "float16", {"bounds": (-0.75, 0.5), "maximize": True}),
        1304,
        """
        reload flattened; delete c; set clip_tensor_norm 30.0; step b masked; step bc in_parts; step ac;
        delete b; average 2; average 2; reload flattened; step ab in_parts; step abc; reload copy;
        average 1; step c masked; average 1; step abc; average 1; step abc; step abc in_parts;
        step abc in_parts; step abc; set clip_tensor_norm 2.0; step abc; set clip_tensor_norm None;
        step ab in_parts; step abc in_parts; delete a; reload copy; step ac in_parts; step b masked;
        average 1; reindex b; step -; reindex a; step abc; step ab; step abc in_parts;
        set clip_norm None; reload deepcopy; reload into itself; step a masked; reindex b; reload file;
        step c in_parts; reload distributed; average 2; set clip_tensor_norm None; step abc in_parts;
        reload copy; step abc in_parts; step b; set clip_norm 1000.0; step abc; average 2;
        set clip_norm 1000.0; step c masked; reload flattened; step abc; step a masked
        """,
    ),
    "a schedule and accumulation through flattened checkpoints": (
        Setup(
            "adagrad",
            "float32",
            {
                "accumulate": 2,
                "loss_scale": 8.0,
                "clip_norm": 20.0,
                "clip_tensor_norm": 30.0,
                "bounds": (-0.75, 0.5),
                "maximize": True,
                "skip_nonfinite": True,
            },
            is_scheduled=True,
        ),
        1818,
        """
        step -; step b masked; average 1; step bc; step a masked; average 1; step abc; reload file;
        reload deepcopy; reload into itself; step ab spoilt; step abc; reload into itself;
        reload pickle; step -; reload deepcopy; step a masked; step ab; step a masked; average 1;
        reload flattened; step ac; step abc; step abc; reload into itself; step abc; step bc spoilt;
        step abc; delete a; reload distributed; set loss_scale None; set maximize False; step b;
        reload pickle; step abc; set bounds (-0.75, 0.5); step abc spoilt; step a masked;
        set loss_scale 8.0; average 1; reload deepcopy; step b masked; reload distributed; step abc;
        step abc; set loss_scale 0.5; step ac; step abc; reload copy; reload flattened; reload pickle;
        set loss_scale 0.5; step ab spoilt; reload copy; step bc spoilt; step c spoilt masked;
        set accumulate 3; reload distributed; average 1; step abc
        """,
    ),
    "accumulation turned off before the first step": (
        Setup(
            "lamb",
            "float16",
            {"accumulate": 2, "clip_norm": 1000.0, "ema": 0.5, "maximize": True, "skip_nonfinite": True},
            is_cautious=True,
        ),
        2404,
        """
        set accumulate 1; step bc spoilt; step abc; set clip_tensor_norm 2.0; step abc; reload deepcopy;
        step abc; set accumulate 1; set maximize False; step abc; step ab; reload flattened; step abc;
        step ab; step b spoilt; step abc; step abc; step abc spoilt; step abc; set maximize False;
        step abc; reload copy; reload deepcopy; average 1; step ac; step ac; reindex b; step abc;
        step ab; reload distributed; set clip_norm None; step c; set clip_norm None; step bc spoilt;
        reload copy; delete b; reload file; step abc; step ab; step abc; step bc; reload pickle;
        step ab; delete b; reload deepcopy; step abc spoilt; average 1; step ab spoilt; reload deepcopy;
        step ac; reload flattened; reindex c; step ab; step abc; step abc; set accumulate 1; step ab;
        step abc; step ab spoilt; set accumulate 2
        """,
    ),
    "an unused average through a reindex": (
        Setup("adan", "float16", {"accumulate": 3, "ema": 0.9}, is_scheduled=True),
        2434,
        """
        set maximize False; step abc; step ab; average 1; reload copy; average 1; set accumulate 1;
        step bc; step abc; step ab; step a masked; delete c; step a masked; reload file;
        reload deepcopy; set accumulate 3; step bc; reindex a; set ema None; step b masked; step ac;
        reload distributed; step a masked; step abc; step ab; step bc; step abc; set clip_norm 1000.0;
        step abc; average 1; step abc; reload file; delete a; step c; reload file; step bc; reload copy;
        set accumulate 2; reload flattened; step abc; step ab; reload deepcopy; step a masked; step bc;
        step a masked; reload into itself; set accumulate 2; step c masked; step ac; delete a;
        set accumulate 3; step ac; step abc; reload deepcopy; step abc; step ab; step c masked;
        reload pickle; set clip_tensor_norm None; step a masked
        """,
    ),
}
