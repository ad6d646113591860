"""Configs, state dicts, copies and checkpoint files."""

import copy
import json
import os
import pickle
import struct

import numpy as np
import pytest
import safetensors.numpy

from fusestep import optim
from support import devices, resumable, runs
from support.algorithms import every_case
from support.copies import COPIES, through_a_file
from support.processes import TESTS, python
from support.runs import bits, shapes_for, take_steps

CPU = devices.Cpu()


def trained(device=CPU, key="adamw", steps=5):
    opt, params = resumable.new_optimizer(key), {path: device.put(p) for path, p in resumable.tree(0).items()}
    resumable.advance(device, opt, params, range(steps))
    return opt, params


@pytest.mark.integration
def test_every_algorithm_resumes_in_a_new_process_with_the_same_bits(tmp_path):
    expected = {}
    for key in resumable.RUNS:
        opt, params = trained(key=key)
        opt.save(tmp_path / f"{key}.safetensors")
        (tmp_path / f"{key}.pickle").write_bytes(pickle.dumps(params))
        resumable.advance(CPU, opt, params, range(5, 11))
        expected[key] = resumable.fingerprint(CPU, opt, params)
    code = """
        import pickle
        from support import devices, resumable
        found = {}
        for key in resumable.RUNS:
            opt, params = optim.load(f"{key}.safetensors"), pickle.load(open(f"{key}.pickle", "rb"))
            resumable.advance(devices.Cpu(), opt, params, range(5, 11))
            found[key] = resumable.fingerprint(devices.Cpu(), opt, params)
        pickle.dump(found, open("found", "wb"))
    """
    python(code, cwd=tmp_path)
    assert pickle.loads((tmp_path / "found").read_bytes()) == expected


@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
def test_a_copy_continues_alike_and_shares_nothing(device, tmp_path, make_copy):
    opt, params = trained(device)
    before = resumable.fingerprint(device, opt, params)
    clone, copied_params = (
        make_copy(opt, tmp_path),
        {path: device.put(device.get(p)) for path, p in params.items()},
    )
    resumable.advance(device, clone, copied_params, range(5, 11))
    assert resumable.fingerprint(device, opt, params) == before
    resumable.advance(device, opt, params, range(5, 11))
    assert resumable.fingerprint(device, opt, params) == resumable.fingerprint(device, clone, copied_params)


def test_state_moves_between_devices(device, tmp_path):
    opt, param = optim.SGD(1, momentum=0.5), np.zeros((2, 3), "f4", order="F")
    grad = np.arange(6, dtype="f4").reshape(2, 3)
    for place in (CPU, device, CPU):
        placed = place.put(param)
        opt.step(placed, place.put(grad))
        assert hasattr(opt.state["0"]["momentum_buffer"], "__cuda_array_interface__") == place.is_gpu
        opt, param = through_a_file(opt, tmp_path), place.get(placed)
    assert (param == -4.25 * grad).all()


def test_stochastic_steps_resume_on_any_number_of_threads(tmp_path, set_threads, rng):
    start, grad = rng.normal(size=(2, 600_000)).astype("bfloat16")
    results = []
    for threads, stop in ((1, None), (2, 50), (1, 50)):
        set_threads(threads)
        opt, param = optim.Adam(state_dtype="param", rounding="stochastic"), start.copy()
        for step in range(100):
            opt = through_a_file(opt, tmp_path) if step == stop else opt
            opt.step(param, grad)
        results.append(param.tobytes())
    assert len(set(results)) == 1


def test_the_version_1_file_opens_whole():
    opt = optim.load(TESTS / "data" / "checkpoint-v1.safetensors")
    expected = json.loads((TESTS / "data" / "checkpoint-v1.json").read_text())
    assert opt.get_config()["options"].items() >= expected["options"].items() and type(opt) is optim.AdamW
    found = opt.state_dict()
    for slots in found["state"].values():
        slots.update({slot: [array.dtype.name, array.astype("f8").tolist()] for slot, array in slots.items()})
    assert found.items() >= expected["state_dict"].items()
    params = {path: np.array(values, dtype) for path, (dtype, values) in expected["params"].items()}
    assert opt.step(params, {path: np.ones_like(param) for path, param in params.items()}).applied
    for path, values in expected["after_a_step_on_ones"].items():
        np.testing.assert_allclose(params[path].astype("f8"), values, rtol=1e-6)


def test_state_follows_paths_and_not_order(tmp_path):
    opt = optim.SGD(1, momentum=1)
    opt.step({"a": np.zeros(()), "b": np.zeros(())}, {"a": np.array(1.0), "b": np.array(2.0)})
    params = {"b": np.zeros(()), "a": np.zeros(())}
    through_a_file(opt, tmp_path).step(params, {"b": np.zeros(()), "a": np.zeros(())})
    assert params == {"a": -1, "b": -2}


def test_renamed_parameters_are_refused_and_new_ones_are_not(tmp_path):
    def step(opt, *paths, idle=()):
        params = {path: np.ones(1) for path in (*paths, *idle)}
        opt.step(params, {path: np.ones(1) if path in paths else None for path in params})

    step(opt := optim.Adam(), "_orig_mod.w", "kept")
    for paths in (["new"], ["w"], ["w", "kept"]):
        with pytest.raises(ValueError, match=f"loaded state of .*'_orig_mod.w'.*'{paths[0]}'"):
            step(resumed := through_a_file(opt, tmp_path), *paths)
        assert resumed.steps == 1 and paths[0] not in resumed.state
    with pytest.raises(ValueError, match="'_orig_mod.w'"), resumed.in_parts():
        step(resumed, "w")
    step(through_a_file(opt, tmp_path), "kept", "expert")
    step(through_a_file(opt, tmp_path), "expert", idle=["kept"])
    with (resumed := through_a_file(opt, tmp_path)).in_parts():
        step(resumed, "expert")
        step(resumed, "kept")
    resumed.state["w"] = resumed.state.pop("_orig_mod.w")
    step(resumed, "w")
    assert dict(resumed.counts) == {"kept": 2, "expert": 1, "w": 2}


def test_a_users_rate_function_is_asked_for_again(tmp_path):
    def rate(step):
        return 1 / (1 + step)

    opt, file = optim.SGD(rate, clip_norm=float("inf")), tmp_path / "opt"
    opt.step(np.ones(1), np.ones(1))
    opt.save(file)
    with pytest.raises(ValueError, match="rate.*lr="):
        optim.load(file)
    assert optim.load(file, lr=rate).lr == copy.deepcopy(opt).lr == 0.5
    optim.SGD(groups={"*": {"lr": rate}}).save(file)
    with pytest.raises(ValueError, match="groups="):
        optim.load(file)
    assert optim.load(file, groups={"*": {"lr": rate}}).steps == 0


def edited_header(content, edit):
    (size,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + size])
    edit(header)
    encoded = json.dumps(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + content[8 + size :]


def with_metadata(**changes):
    return lambda content: edited_header(content, lambda header: header["__metadata__"].update(changes))


DAMAGE = {
    "empty": (lambda content: b"", "cut short"),
    "cut": (lambda content: content[:-1], "cut short"),
    "text": (lambda content: b"not a checkpoint at all", "not a safetensors"),
    "huge-header": (lambda content: struct.pack("<Q", 2**60) + content[8:], "damaged"),
    "huge-tensor": (
        lambda c: edited_header(
            c, lambda h: h["state/float32/nearest/exp_avg"].update(shape=[2**40], data_offsets=[0, 2**42])
        ),
        "damaged",
    ),
    "foreign": (lambda content: safetensors.numpy.save({"w": np.ones(1)}), "not a fusestep"),
    "newer": (with_metadata(version="3"), "newer"),
    "no-counts": (with_metadata(progress="{}"), "damaged"),
    "bad-json": (with_metadata(config="{"), ""),
    "unknown-class": (with_metadata(config='{"class": "Mine", "options": {}}'), "Mine"),
    "other-class": (with_metadata(config='{"class": "Lion", "options": {}}'), "adamw"),
    "unknown-option": (with_metadata(config='{"class": "AdamW", "options": {"fancy": 1}}'), "fancy"),
}


@pytest.mark.parametrize(("damage", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_named(tmp_path, damage, cause):
    file = tmp_path / "broken.safetensors"
    trained(steps=1)[0].save(file)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"broken.safetensors.*{cause}"):
        optim.load(file)


def test_unsuitable_state_leaves_the_optimizer_as_it_was():
    def after_a_step(opt, size):
        opt.step({"w": np.ones(size)}, {"w": np.ones(size)})
        return opt

    opt = after_a_step(optim.Adam(), 3)
    before = opt.state_dict()
    others = [
        after_a_step(*other).state_dict()
        for other in ((optim.NAdam(), 3), (optim.Adam(amsgrad=True), 3), (optim.Adam(), 4))
    ]
    for bad in (
        *others,
        before | {"counts": {"w": -1}},
        before | {"state": {"w": {"exp_avg": "x", "exp_avg_sq": "y"}}},
    ):
        with pytest.raises(ValueError, match="'w'"):
            opt.load_state_dict(bad)
    np.testing.assert_equal(opt.state_dict(), before)
    fresh = optim.Adam()
    fresh.load_state_dict(before)
    with pytest.raises(ValueError, match="'w'.*shape"):
        after_a_step(fresh, (3, 1))


@pytest.mark.posix("resource limits")
def test_a_full_disk_leaves_the_old_file(tmp_path):
    code = """
        import resource, signal
        opt = optim.Adam()
        opt.save("opt")
        opt.step(np.ones(50_000), np.ones(50_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            opt.save("opt")
        except OSError as error:
            print(error)
    """
    assert "opt" in python(code, cwd=tmp_path)
    assert optim.load(tmp_path / "opt").steps == 0 and os.listdir(tmp_path) == ["opt"]


@pytest.mark.posix("links and file modes")
def test_saving_keeps_a_link_and_the_files_mode(tmp_path):
    file, link = tmp_path / "file", tmp_path / "latest"
    file.touch(0o640)
    link.symlink_to(file)
    optim.Lion().save(link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640 and type(optim.load(file)) is optim.Lion


def test_state_from_an_unscaled_run_leaves_a_dynamic_scale_at_its_start():
    opt = optim.Adam(loss_scale="dynamic")
    opt.load_state_dict(optim.Adam().state_dict())
    assert opt.loss_scale == 2**16


def test_unpickled_state_is_not_the_pickles_memory():
    opt, buffers = optim.SGD(momentum=0.5), []
    opt.step(np.ones(2), np.ones(2))
    clone = pickle.loads(pickle.dumps(opt, 5, buffer_callback=buffers.append), buffers=map(bytes, buffers))
    clone.step(np.ones(2), np.ones(2))
    assert buffers and (clone.state["0"]["momentum_buffer"] == 1.5).all()


def test_a_config_may_have_its_groups_as_a_dict():
    opt = optim.from_config({"class": "SGD", "options": {"groups": {"*": {"lr": 2}}}})
    assert opt.get_config() == optim.SGD(groups={"*": {"lr": 2}}).get_config()


@every_case(plain=False)
def test_a_bfloat16_run_resumes_from_a_file_and_a_pickle(device, tmp_path, algorithm, options):
    def run(opt, steps, params=None):
        return take_steps(device, opt, shapes_for(algorithm), steps, params, "bfloat16")

    options = options | {
        "lr": optim.schedules.cosine(options["lr"], 9),
        "groups": {"1": {"lr_scale": 0.5}},
        "state_dtype": "bfloat16",
    }
    straight = bits(device, *run(algorithm.cls(**options), range(5)))
    opt, params = run(algorithm.cls(**options), range(2))
    opt.save(tmp_path / "opt")
    opt, _ = run(optim.load(tmp_path / "opt"), [2], params)
    assert bits(device, *run(pickle.loads(pickle.dumps(opt)), [3, 4], params)) == straight


def test_prodigy_forgets_deleted_state_with_or_without_a_reload_and_recalls_it_if_it_is_put_back(device):
    def run(reloads=False, puts_back=False, deletes=True):
        params = runs.ones(device, "a", "b")
        opt = runs.stepped(optim.Prodigy(d0=0.01), params, 8, device)
        aside = opt.state.pop("b") if deletes else None
        if puts_back:
            assert opt.d
            opt.state["b"] = aside
        opt = runs.stepped(copy.deepcopy(opt) if reloads else opt, {"a": params["a"]}, 4, device)
        return opt.d, device.read(params["a"])[0]

    assert run() == run(reloads=True) != run(deletes=False) == run(puts_back=True)


@pytest.mark.parametrize("cls", [optim.Prodigy, optim.ScheduleFreeAdamW, optim.NAdam])
def test_carried_numbers_left_under_an_old_path_are_refused(cls):
    (opt := cls()).step({"old": np.ones(2)}, {"old": np.ones(2)})
    saved = opt.state_dict()
    renamed = saved | {key: {"new": saved[key]["old"]} for key in ("state", "counts")}
    with pytest.raises(ValueError, match="no .carried. numbers for 'new'"):
        cls().load_state_dict(renamed)


def test_a_count_that_is_set_before_the_first_step_is_saved(tmp_path):
    opt, params = optim.Adam(0.1), np.zeros((3, 1))
    opt.counts.update([("0", 1000)])
    opt.save(tmp_path / "opt")
    for own, param in zip((copy.deepcopy(opt), optim.load(tmp_path / "opt"), opt), params, strict=True):
        own.step(param, np.ones(1))
        assert own.counts["0"] == 1001 and param == pytest.approx(-0.2515, abs=1e-4)
