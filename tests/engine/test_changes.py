"""A model that changes after `parallelize` trains as it would under a DDP that was built again."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline.engine.registry import engine_of
from tests.engine.harness import STEPS, WIDTH, Run, check, make_mlp, make_sgd, train
from tests.support.ranks import on_ranks, outcomes_on_ranks


class LowRankAdapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def change(model, optimizer, how):
    """Each rank draws other values for the new weights. Returns the optimizer to go on with."""
    if how == "new head":
        model[4] = nn.Linear(WIDTH, 5)
        optimizer.add_param_group({"params": model[4].parameters()})
    elif how == "adapter":
        model.requires_grad_(False).zero_grad()
        model[2] = LowRankAdapter(model[2])
        optimizer.add_param_group({"params": [p for p in model.parameters() if p.requires_grad]})
    elif how == "assigned":
        model.load_state_dict(make_mlp().state_dict(), assign=True)
        return make_sgd(model)
    elif how == "resized":
        model[4].weight.data, model[4].bias.data = torch.randn(20, WIDTH), torch.zeros(20)
        model[4] = model[4]
        model.zero_grad()
        optimizer.state.clear()
    return optimizer


def clip_and_step(run, model, net, optimizer):
    model.zero_grad()
    run.backward(net)
    run.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    optimizer.step()


def change_in_mid_run(run, how, parallelize_again):
    model, optimizer, net = run.start()
    for step in range(STEPS + 2):
        if step == 3:
            if run.engine == "ddp":
                del net, run.no_sync
                gc.collect()
            optimizer = change(model, optimizer, how)
            if run.engine == "ddp" or parallelize_again:
                run.models.clear()
                net = run.parallelize(model, optimizer)
            run.models[:] = [(model, optimizer)]
        clip_and_step(run, model, net, optimizer) if step in (3, 4) else run.step(net, optimizer)


@pytest.mark.parametrize("parallelize_again", [False, True])
@pytest.mark.parametrize("how", ["new head", "adapter", "assigned", "resized"])
def test_new_parameters_are_averaged(how, parallelize_again):
    check(change_in_mid_run, how, parallelize_again, note=...)


def change_unannounced(run, how):
    model, optimizer, net = run.start()
    for step in range(STEPS):
        if step == 2:
            torch.manual_seed(7)
            if how == "in evaluation mode":
                change(model, optimizer, "adapter")
                model.eval()
            else:
                model.requires_grad_(how == "beside others").zero_grad()
                model.insert(1, nn.Linear(WIDTH, WIDTH))
                optimizer.param_groups[0]["params"] += model[1].parameters()
        run.step(net, optimizer) if how == "alone" else clip_and_step(run, model, net, optimizer)


@pytest.mark.parametrize("how", ["in evaluation mode", "beside others", "alone"])
def test_a_change_that_shows_only_after_forward(how):
    check(change_unannounced, how, reference="oracle", overlaps=None, note=...)


def insert_after_deleting_nothing():
    run = Run("paceline", {})
    model, optimizer, net = run.start()
    del model[len(model) :]
    run.step(net, optimizer)
    model.insert(1, nn.Linear(WIDTH, WIDTH))
    run.backward(net)
    return model[1].weight.grad.clone()


def test_a_layer_that_no_optimizer_has_is_averaged_after_an_empty_deletion():
    assert torch.equal(*on_ranks(2, insert_after_deleting_nothing))


def add_in_new_dictionaries():
    run = Run("paceline", {})
    model, optimizer, net = run.start()
    run.step(net, optimizer)
    holder = model[1]
    holder.register_forward_hook(lambda module, _, output: output * sum(p.sum() for p in module.parameters()))
    holder._modules = {"first": nn.Linear(2, 2), **holder._modules}
    run.step(net, optimizer)
    gradients = [holder.first.weight.grad.clone()]
    holder._parameters = {"scale": nn.Parameter(torch.ones(()))}
    run.step(net, optimizer)
    gradients.append(holder.scale.grad.clone())
    holder._buffers = {"count": torch.tensor(float(run.rank))}
    for _ in range(2):
        run.step(net, optimizer)
    return [*gradients, holder.count.clone()]


def test_what_a_module_gets_in_a_new_dictionary_is_kept_equal():
    torch.testing.assert_close(*on_ranks(2, add_in_new_dictionaries), rtol=0, atol=0)


class Tempered(nn.Module):
    def __init__(self, model, temperature):
        super().__init__()
        self.model, self.temperature = model, temperature

    def forward(self, x):
        return self.model(x) * self.temperature


def train_a_parameter_outside_the_model(run):
    whole = Tempered(make_mlp(), nn.Parameter(torch.rand(())))
    optimizer = make_sgd(whole)
    net = run.parallelize(whole if run.engine == "ddp" else whole.model, optimizer)
    run.models[:] = [(whole, optimizer)]
    for _ in range(STEPS):
        run.step(net if run.engine == "ddp" else whole, optimizer)


def test_a_parameter_that_only_the_optimizer_has_is_averaged():
    check(train_a_parameter_outside_the_model)


def evaluate_other_weights_on_one_rank(run):
    model, optimizer, net = run.start()
    for _ in range(3):
        run.step(net, optimizer)
    run.see(*model.parameters())
    run.models.clear()
    if run.rank == 0:
        model.load_state_dict(make_mlp().state_dict(), assign=True)
        run.see(model.eval()(run.batch()))


def test_one_rank_alone_may_load_weights_and_evaluate():
    check(evaluate_other_weights_on_one_rank)


def share_a_backbone(run):
    first, first_optimizer, _ = run.start()
    run.start(nn.Sequential(first[0], nn.Linear(WIDTH, WIDTH)))
    run.step(first, first_optimizer)


def test_a_replaced_model_cannot_go_on_with_local_gradients():
    for failure in outcomes_on_ranks(2, train, "paceline", share_a_backbone):
        assert "2.weight is no longer averaged" in failure.message


def wrap_in_ddp_too(run, wrapped_first):
    model = make_mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    run.models.append((model, optimizer))
    wrapper = DistributedDataParallel(model) if wrapped_first else None
    if run.engine == "paceline":
        paceline.parallelize(model, optimizer)
    wrapper = wrapper or DistributedDataParallel(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with wrapper.no_sync():
            run.backward(wrapper)
        run.backward(wrapper)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_ddp_around_a_parallelized_model_gives_ddps_numbers(wrapped_first):
    check(wrap_in_ddp_too, wrapped_first, overlaps=False, note="inside DistributedDataParallel")


def wrap_a_part_in_ddp(run):
    model, _, _ = run.start()
    DistributedDataParallel(model[0])(run.batch())


def test_ddp_around_a_part_is_refused():
    for failure in outcomes_on_ranks(2, train, "paceline", wrap_a_part_in_ddp):
        assert "wraps part of a parallelized model, but not 2.weight" in failure.message


def keep_an_expert_on_each_rank(run):
    model = make_mlp()
    model[2].register_buffer("tokens", torch.full((1 + run.rank,), run.rank))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.tokens"])
    _, optimizer, net = run.start(model)
    for _ in range(12):
        run.step(net, optimizer)
    run.see(*model.state_dict().values())
    run.models.clear()


def test_what_ddp_would_ignore_stays_each_ranks_own():
    check(keep_an_expert_on_each_rank)


def copy_a_parallelized_model():
    model = make_mlp()
    paceline.parallelize(model, make_sgd(model))
    with copy.deepcopy(model).no_sync():
        return pickle.dumps(model)


def test_a_pickled_model_needs_no_paceline():
    assert b"paceline" not in on_ranks(1, copy_a_parallelized_model)[0]


def count_buckets_that_outlive_a_change():
    paceline.init()
    model = make_mlp()
    model, optimizer = paceline.parallelize(model, make_sgd(model))
    gc.disable()  # A full GPU starts no collection.
    buckets = []
    for _ in range(3):
        model.append(layer := nn.Linear(WIDTH, WIDTH))
        optimizer.add_param_group({"params": layer.parameters()})
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(WIDTH)).sum().backward()
            buckets.append(weakref.ref(engine_of(model).step.gradients.layout.buckets[0]))
            optimizer.step()
    return [bucket() is not None for bucket in buckets[1::2]]


def test_the_old_buckets_are_freed_at_once_when_the_model_changes():
    assert on_ranks(1, count_buckets_that_outlive_a_change) == [[False, False, True]]
