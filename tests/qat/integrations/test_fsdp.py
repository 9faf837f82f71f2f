"""The callback under FSDP2, in two processes."""

import fsdp_trainers

import launching


def test_a_sharded_model_ships_as_it_has_trained(model_folder, tmp_path):
    processes = launching.start(2, fsdp_trainers.everything, str(model_folder), tmp_path)
    assert launching.finish(processes, seconds=200) == [0, 0]
