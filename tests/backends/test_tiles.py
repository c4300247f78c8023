"""Which tiles a call gets on each card, by the rule and by tables. No GPU is needed."""

import itertools
import json
import re

import pytest
from cases import RULES
from compiling import operands_of
from variants import FP16, prefill, step

import flashdelta as fd
from flashdelta.backends.device import CARDS
from flashdelta.backends.gpu.views import describe
from flashdelta.backends.triton.tiles import prefill_tiles, step_tiles
from flashdelta.backends.triton.tiling import table
from flashdelta.backends.triton.tiling.rule import EVERY_EXTRAS, Extras, chain_setting, ruled_setting
from flashdelta.backends.triton.tiling.setting import KERNELS, Setting, Use, allowed_settings, family
from flashdelta.backends.triton.tiling.table import TableError, save, setting_in_force, user_path
from flashdelta.cli import main

H100 = fd.Device.named("sm_90")
SCAN = Use("kda", "scan")
MEASURED = (Setting(16, 1, 1), Setting(32, 2, 3), Setting(128, 8, 1))  # none is the rule's
USES = [
    Use(rule, kernel, *dims, dtype, layout)
    for rule, kernel, dtype, layout in itertools.product(RULES, KERNELS, ("bfloat16", "float32"), ("vk", "kv"))
    for dims in ((8, 8), (64, 64), (96, 192), (128, 128), (256, 16), (256, 256))
]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv(table.TABLES_VARIABLE, str(tmp_path / "user"))
    monkeypatch.setattr(table, "SHIPPED", tmp_path / "shipped")


def views_with(work, make=prefill, **options):
    views = describe(*operands_of(make, options | {"heads": (1, 1)}))
    return views.of(views.problem._replace(rows=work))


def scan_setting(work, **options):
    scan = prefill_tiles(views_with(work, **options), H100).scan
    return Setting(scan.size, scan.warps, scan.stages)


def edit_table(change):
    path = user_path(H100)
    save(path, H100, "H100", {SCAN: MEASURED})
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path


def test_a_device_takes_the_sizes_of_its_card():
    assert fd.Device(arch="sm_86").shared_memory == fd.Device.named("sm_120").shared_memory == 99 * 1024
    assert fd.Device(arch="gfx942", multiprocessors=228).multiprocessors == 228
    with pytest.raises(ValueError, match="arch must be one of gfx90a"):
        fd.Device.named("sm_75")


def test_cards_outside_the_list_join_a_family():
    devices = [fd.Device(arch=arch) for arch in ("sm_87", "sm_101", "gfx1200", "gfx908")]
    assert list(map(family, devices)) == ["ampere", "blackwell", "rdna", "cdna"]
    assert {(device.multiprocessors, device.shared_memory) for device in devices} == {(1, 48 * 1024)}


@pytest.mark.parametrize("arch", CARDS)
def test_the_rule_picks_only_allowed_settings(arch):
    card = fd.Device.named(arch)
    for use in USES:
        picked = {ruled_setting(use, work, card, extra) for extra in EVERY_EXTRAS for work in (0, 400, 10**5)}
        assert picked <= set(allowed_settings(use, card)), use


def test_settings_known_to_miscompile_are_not_allowed():
    for arch in ("gfx942", "gfx950", "gfx1100"):
        card = fd.Device.named(arch)
        assert max(setting.stages for setting in (*allowed_settings(SCAN, card), chain_setting(128, card))) == 2
    for arch in ("sm_100", "sm_120"):
        card = fd.Device.named(arch)
        assert max(setting.warps for setting in (*allowed_settings(SCAN, card), chain_setting(128, card))) == 2


@pytest.mark.parametrize("arch", CARDS)
def test_every_class_of_work_spans_a_factor_of_two(arch):
    card = fd.Device.named(arch)
    for use in (use for use in USES if use.key_dim == 128 and use.rule == "gdn" and use.dtype == "bfloat16"):
        for conv in (False, True):
            settings = [ruled_setting(use, work, card, Extras(conv)) for work in range(2600)]
            starts = [work for work in range(1, 2600) if settings[work] != settings[work - 1]]
            assert all(later >= 2 * earlier for earlier, later in itertools.pairwise([1, *starts]))
            assert not (use.is_prefill and starts), "batch invariance relies on this"
    assert all(later >= 2 * earlier for earlier, later in itertools.pairwise(table.WORK_CLASSES))


def test_a_table_sets_each_class_of_work():
    save(user_path(H100), H100, "H100", {SCAN: MEASURED})
    picked = [scan_setting(work, rule="kda") for work in (0, 127, 128, 511, 512, 10**5)]
    assert picked == [setting for setting in MEASURED for _ in range(2)]


@pytest.mark.parametrize(
    "other",
    [
        {"rule": "gdn"},
        {"rule": "gdn2"},
        {"dims": (128, 64)},
        {"dims": (96, 128)},
        {"dtype": FP16},
        {"layout": "kv"},
        {"batch_invariant": True},
        {"checkpoint_every": 64},
    ],
    ids=str,
)
def test_an_entry_serves_only_the_calls_that_it_was_measured_for(other):
    options = {"rule": "kda"} | other
    before = [prefill_tiles(views_with(work, **options), H100) for work in (1, 200, 2000)]
    save(user_path(H100), H100, "H100", {SCAN: MEASURED})
    assert [prefill_tiles(views_with(work, **options), H100) for work in (1, 200, 2000)] == before
    assert len(set(before)) == 1


def test_each_step_finds_its_own_entry():
    settings = {kernel: Setting(8 << index, 2) for index, kernel in enumerate(KERNELS[2:])}
    save(user_path(H100), H100, "H100", {Use("gdn", kernel): (s,) * 3 for kernel, s in settings.items()})

    def picked(whole_head, **options):
        tiles = step_tiles(views_with(9, step, **options), H100, whole_head=whole_head)
        return Setting(tiles.values, tiles.warps)

    found = [picked(whole_head, form=form) for whole_head in (False, True) for form in ("decode", "table")]
    assert found == list(settings.values())
    assert picked(True, form="deferred").warps != 2
    assert picked(False, form="table", tree=True).warps != 2
    assert picked(False, rule="kda").warps != 2


def test_the_users_table_overrides_the_shipped_one_entry_by_entry():
    other = SCAN._replace(rule="gdn")
    save(table.SHIPPED / "sm_90.json", H100, "H100", {SCAN: MEASURED, other: MEASURED})
    save(user_path(H100), H100, "H200", {SCAN: MEASURED[::-1]})
    assert (setting_in_force(SCAN, 1, H100), setting_in_force(other, 1, H100)) == (MEASURED[-1], MEASURED[0])
    a100 = fd.Device.named("sm_80")
    assert setting_in_force(SCAN, 1, a100) == ruled_setting(SCAN, 1, a100)


def test_the_default_place(monkeypatch, tmp_path):
    monkeypatch.delenv(table.TABLES_VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert user_path(H100) == tmp_path / "flashdelta" / "sm_90.json"


def test_the_shipped_tables_load(monkeypatch):
    monkeypatch.undo()
    for arch in CARDS:
        assert bool(table.shipped_entries(fd.Device.named(arch))) == (table.SHIPPED / f"{arch}.json").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.update(version=2), "the newer version 2"),
        (lambda d: d.update(version="1"), "'version' is missing or is not of type int"),
        (lambda d: d.update(arch="gfx942"), "tuned for gfx942, and this card is sm_90"),
        (lambda d: d.update(format="flashdelta bench"), "another kind of file"),
        (lambda d: d.pop("entries"), "'entries' is missing"),
        (lambda d: d["entries"].append(7), "'rule' is missing"),
        (lambda d: d["entries"].append(d["entries"][0]), "two entries are for the same kda scan"),
        (lambda d: d["entries"][0].update(rule="mamba"), "the rule 'mamba'"),
        (lambda d: d["entries"][0].update(key_dim=0), "the key_dim 0"),
        (lambda d: d["entries"][0]["settings"].pop(), "has 2 settings, not 3"),
        (lambda d: d["entries"][0]["settings"][1].__setitem__(0, 48), "cannot have [48, 2, 3] on sm_90"),
        (lambda d: d["entries"][0]["settings"].__setitem__(1, None), "cannot have None"),
    ],
)
def test_a_bad_table_names_its_file_and_the_cause(change, cause):
    path = edit_table(change)
    with pytest.raises(TableError, match=f"{re.escape(str(path))}: .*{re.escape(cause)}"):
        scan_setting(1, rule="gdn")


@pytest.mark.parametrize(
    "content", [b"", b'{"format": "flashdelta til', b"\xff\xfe\xfd", b"[" * 10**5, b"1" * 5000], ids=len
)
def test_a_table_that_is_not_json(content, capsys):
    edit_table(dict.clear).write_bytes(content)
    assert main(["inspect", "--target", "sm_90", "--json"]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert "sm_90.json: it is damaged: not JSON" in err


def test_the_variable_must_name_a_folder(monkeypatch):
    monkeypatch.setenv(table.TABLES_VARIABLE, str(edit_table(lambda _: None)))
    with pytest.raises(TableError, match="must be a folder"):
        scan_setting(1)


def test_a_table_that_cannot_be_read():
    user_path(H100).mkdir(parents=True)
    with pytest.raises(TableError, match=r"cannot be read \(Is a directory\)"):
        scan_setting(1)


def test_a_table_checked_with_another_triton_is_set_aside_with_a_warning():
    edit_table(lambda document: document.update(triton="3.1"))
    with pytest.warns(UserWarning, match=r"checked with Triton 3\.1"):
        assert scan_setting(1, rule="kda") == ruled_setting(SCAN, 1, H100)
