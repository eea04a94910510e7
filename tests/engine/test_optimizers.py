"""Whatever a loop does with its optimizer, it sees what it would see under DDP."""

import copy
import importlib
import pickle
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import paceline
from paceline.engine.optimizers import KNOWN
from paceline.errors import InputError
from tests.engine.harness import MOST, STEPS, WIDTH, assert_same, check, make_mlp, make_sgd, train
from tests.support.ranks import on_ranks

SETTINGS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"amsgrad": True, "weight_decay": 0.01},
    "RMSprop": {"momentum": 0.5, "centered": True},
}
NAMES = [
    name
    for name, member in vars(optim).items()
    if isinstance(member, type) and issubclass(member, optim.Optimizer)
    if name not in ("Optimizer", "LBFGS", "SparseAdam")
]


def use_stock_optimizer(run, name, variant):
    # Muon takes matrices only.
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=name != "Muon") for _ in range(3)))
    settings = {"lr": 0.01} | SETTINGS.get(name, {}) | variant
    _, optimizer, net = run.start(model, lambda model: getattr(optim, name)(model.parameters(), **settings))
    for _ in range(STEPS):
        run.step(net, optimizer)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, {}) for name in NAMES),
        *((name, {"foreach": True}) for name in NAMES if name != "Muon"),
        *((name, {"fused": True}) for name in ("SGD", "Adam", "AdamW", "Adagrad")),
        ("SGD", {"momentum": 0, "nesterov": False}),
    ],
    ids=str,
)
def test_every_stock_optimizer_overlaps(name, variant):
    check(use_stock_optimizer, name, variant)


def step_inside_autocast(run):
    _, optimizer, net = run.start(make_optimizer=lambda model: optim.Adafactor(model.parameters(), 0.1))
    for _ in range(STEPS):
        optimizer.zero_grad()
        run.backward(net)
        with torch.autocast("cpu", torch.bfloat16):
            optimizer.step()


def test_an_optimizer_that_autocast_affects():
    check(step_inside_autocast, overlaps=False)


def use_lbfgs(run):
    _, optimizer, net = run.start(make_optimizer=lambda model: optim.LBFGS(model.parameters(), lr=0.1, max_iter=3))

    def closure():
        optimizer.zero_grad()
        loss = run.backward(net).detach()
        torch.distributed.all_reduce(loss)
        return loss

    for _ in range(3):
        optimizer.step(closure)


def test_lbfgs_sees_every_gradient():
    check(use_lbfgs, overlaps=False, note="LBFGS is not known")


def use_timm(run, optimizer_name):
    import timm.optim
    import timm.scheduler
    import timm.utils

    model = timm.create_model("test_vit", num_classes=3, img_size=32, depth=1)
    _, optimizer, net = run.start(
        model, lambda model: timm.optim.create_optimizer_v2(model, optimizer_name, 1e-3, 0.05)
    )
    scheduler = timm.scheduler.CosineLRScheduler(optimizer, t_initial=STEPS, warmup_t=2, t_in_epochs=False)
    ema = timm.utils.ModelEmaV3(model, decay=0.5)
    for step in range(STEPS):
        run.step(net, optimizer, batch=run.batch(2, 3, 32, 32))
        ema.update(model)
        scheduler.step_update(step + 1)
    run.see(*ema.state_dict().values())


@pytest.mark.slow
def test_timms_lamb_which_looks_at_all_gradients_at_once():
    check(use_timm, "lamb", overlaps=False, note="Lamb is not known")


@pytest.mark.slow
def test_timms_model_optimizer_scheduler_and_ema():
    check(use_timm, "adamw", overlaps=False, note="model_ema.py")


def use_outside_optimizer(run, package, name):
    kind = getattr(importlib.import_module(package), name)
    settings = {} if name == "Adafactor" else {"lr": 0.01, "weight_decay": 0.01}
    settings |= {"momentum": 0.9} if name in ("Lars", "SGDW") else {}
    model, optimizer, net = run.start(make_optimizer=lambda model: kind(model.parameters(), **settings))
    for step in range(STEPS + 2):
        run.step(net, optimizer)
        if step == 3:
            run.see(*copy.deepcopy(optimizer.state[model[4].weight]).values())
    run.see(*(value for group in optimizer.state_dict()["param_groups"] for value in group.values()))


@pytest.mark.slow
@pytest.mark.parametrize(("package", "module"), [("timm", "timm.optim"), ("transformers", "transformers.optimization")])
def test_the_known_optimizers_of_other_packages_overlap(package, module):
    for comparisons in on_ranks(2, compare_outside_optimizers, package, module):
        assert comparisons.keys() == KNOWN[package]
        for name, (expected, found) in comparisons.items():
            assert_same(found, expected, msg=lambda text, name=name: f"{name}: {text}")
            assert found.deferred_share > MOST, name


def compare_outside_optimizers(package, module):
    return {
        name: [
            train(engine, use_outside_optimizer, (module, name), held=engine != "ddp") for engine in ("ddp", "wrapper")
        ]
        for name in sorted(KNOWN[package])
    }


class Assigning(optim.Optimizer):
    """It counts in Python numbers, and assigns new tensors where torch's optimizers write in place."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})
        self.calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["count"] += 1
            for parameter in (p for p in group["params"] if p.requires_grad and p.grad is not None):
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["sum"] = state.get("sum", 0) + parameter.grad
                parameter.data = parameter.data - group["lr"] * state["sum"] / (
                    self.calls + group["count"] + state["count"]
                )


def use_a_declared_optimizer(run, how):
    paceline.declare_independent(Assigning)
    model, optimizer, net = run.start(make_optimizer=lambda model: Assigning(model.parameters()))
    for step in range(STEPS + 2):
        run.step(net, optimizer)
        if step == 1:
            held = optimizer.state if how == "hold all" else optimizer.state[model[0].bias]
        elif step == 4 and how == "pickle":
            run.see(*(state["count"] for state in pickle.loads(pickle.dumps(optimizer.state)).values()))
        elif step == 4 and how == "load":
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        elif step > 1 and how != "load":
            run.see(*(held[model[0].bias] if how == "hold all" else held).values())
    run.see(optimizer.calls, optimizer.param_groups[0]["count"])


@pytest.mark.parametrize("engine", ["paceline", "wrapper"])
@pytest.mark.parametrize("how", ["hold one", "hold all", "pickle", "load"])
def test_a_declared_optimizer_may_count_and_assign(engine, how):
    check(use_a_declared_optimizer, how, engine=engine, overlaps=None if how == "hold all" else True, note=...)


class Derived(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def count_hooks_of_a_subclass(run):
    optim.Adam([torch.ones(1)])  # Now the parent's `step` runs hooks too.
    paceline.declare_independent(Derived)
    _, optimizer, net = run.start(make_optimizer=lambda model: Derived(model.parameters()))
    optimizer.register_step_post_hook(lambda *_: run.see("hook"))
    for _ in range(STEPS):
        run.step(net, optimizer)
        run.see(isinstance(optimizer.state, dict))


def test_a_declared_subclass_runs_no_hook_with_each_bucket():
    check(count_hooks_of_a_subclass, engine="wrapper")


def test_only_an_optimizer_class_can_be_declared():
    with pytest.raises(InputError, match="takes a subclass"):
        paceline.declare_independent(make_sgd(make_mlp()))


def use_scheduler(run, built_first):
    warnings.simplefilter("error", UserWarning)
    model = make_mlp()
    optimizer = make_sgd(model)
    if built_first:
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=STEPS + 1)
    net = run.parallelize(model, optimizer)
    if not built_first:
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=STEPS + 1)
    for _ in range(STEPS):
        run.step(net, optimizer)
        scheduler.step()


@pytest.mark.parametrize("built_first", [True, False])
def test_an_update_uses_the_rate_of_its_own_step(built_first):
    check(use_scheduler, built_first)


def set_rates_by_hand(run):
    def make_optimizer(model):
        groups = [{"params": model[0].parameters(), "lr": torch.tensor(0.02)}, {"params": model[2].parameters()}]
        return optim.AdamW(groups, lr=0.01)

    model, optimizer, net = run.start(make_optimizer=make_optimizer)
    for step in range(STEPS + 2):
        model.zero_grad()
        run.backward(net)
        optimizer.param_groups[1]["betas"] = (0.5 + step / 20, 0.9)
        optimizer.step()
        optimizer.param_groups[0]["lr"].mul_(0.5)
        optimizer.param_groups[1]["lr"] *= 2
        if step == 2:
            optimizer.add_param_group({"params": model[4].parameters(), "weight_decay": 0.5})


def test_groups_rates_set_by_hand_and_a_group_added_later():
    check(set_rates_by_hand)


def use_hooks_and_a_closure(run):
    model, optimizer, net = run.start()
    optimizer.register_step_pre_hook(lambda *_: run.see("before"))
    optimizer.register_step_post_hook(lambda *_: run.see("after"))
    handle = register_optimizer_step_post_hook(lambda *_: run.see("after any optimizer"))

    def closure():
        optimizer.zero_grad()
        return run.backward(net)

    for step in range(STEPS):
        run.see(optimizer.step(closure) if step % 2 else optimizer.step(closure=closure))
    optimizer.register_step_post_hook(lambda *_: run.see(model[2].weight))
    optimizer.step(closure)
    handle.remove()


def test_hooks_fire_once_and_closures_run():
    check(use_hooks_and_a_closure)


def handle_state(run, how):
    model, optimizer, net = run.start(make_optimizer=lambda model: optim.Adam(model.parameters(), 0.01))
    for step in range(STEPS + 1):
        run.step(net, optimizer)
        state = optimizer.state[model[2].weight]
        if step == 1:
            saved, held = copy.deepcopy(optimizer.state_dict()), state["exp_avg"]
        elif step != 4:
            continue
        elif how == "read":
            run.see(state["exp_avg_sq"], float(state["step"]))
        elif how == "read what was held":
            run.see(held)
        elif how == "replace":
            state["exp_avg"] = torch.zeros(WIDTH, WIDTH)
        elif how == "clear":
            optimizer.state.clear()
        elif how == "load":
            optimizer.load_state_dict(saved)
        elif how == "copy":
            run.see(*(state["exp_avg"] for state in copy.deepcopy(optimizer).state.values()))
        elif how == "step again":
            optimizer.step()


@pytest.mark.parametrize("how", ["read", "read what was held", "replace", "clear", "load", "copy", "step again"])
def test_optimizer_state_right_after_a_step(how):
    check(handle_state, how)


def use_a_second_optimizer(run):
    model, first, net = run.start(make_optimizer=lambda model: make_sgd(model[0]))
    second = optim.Adam([*model[2].parameters(), *model[4].parameters()], 0.01)
    for _ in range(STEPS):
        model.zero_grad()
        run.backward(net)
        first.step()
        second.step()


def test_a_second_optimizer_that_paceline_never_saw():
    check(use_a_second_optimizer, note="test_optimizers.py")


def train_a_gan(run):
    generator, generator_optimizer, generate = run.start()
    critic, critic_optimizer, criticise = run.start()
    for _ in range(STEPS):
        fake = generate(run.batch())
        critic.zero_grad()
        run.backward(criticise)
        run.backward(criticise, batch=fake.detach())
        critic_optimizer.step()
        generator.zero_grad()
        run.backward(criticise, batch=fake)
        generator_optimizer.step()


def test_two_models_and_optimizers():
    check(train_a_gan)
