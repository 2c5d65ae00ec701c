//! The Python package and the PyTorch back end. The programs are in tests/python.
//!
//! Everything that imports PyTorch runs on a cluster's hosts, which have no route out.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::support::{Cluster, Finished, RCX, REPOSITORY, Run, rcx, scratch, without_settings};

/// Debian's, which has no PyTorch that the back end supports.
const SYSTEM_PYTHON: &str = "/usr/bin/python3";
const FOUND: &str = "3 ranks found [3.0, -2.0]\n";

/// `RCX_TEST_PYTHON` names an interpreter with another PyTorch.
fn newest_python() -> PathBuf {
    let mut install = Command::new(Path::new(REPOSITORY).join("scripts/install-newest-torch"));
    let installed = || install.finish().success().stdout.trim().into();
    env::var_os("RCX_TEST_PYTHON").map_or_else(installed, Into::into)
}

/// Returns the interpreter of one of `benches/install-peers`' environments.
fn python(peer: &str) -> PathBuf {
    let mut install = Command::new(Path::new(REPOSITORY).join("benches/install-peers"));
    Path::new(install.arg(peer).finish().success().stdout.trim()).join(peer).join("bin/python")
}

fn share(cluster: &Cluster, file: &str) -> String {
    cluster.share(&Path::new(REPOSITORY).join(file))
}

/// rcx on the head, for three ranks on two hosts.
fn on_two_hosts(cluster: &Cluster, flags: &[&str]) -> Command {
    let mut command = cluster.rcx();
    command.args(["run", "--hosts", "host1:2,host2:1"]).args(flags);
    command
}

/// Lays out the package and the command as pip does from the wheel, and returns the module path.
fn install_as_wheel(cluster: &Cluster) -> PathBuf {
    let packages = cluster.shared().join("packages");
    fs::create_dir_all(packages.join("bin")).unwrap();
    let sources = Path::new(REPOSITORY).join("runtime/python/.");
    Command::new("cp").arg("-r").arg(sources).arg(&packages).finish().success();
    symlink(cluster.shared().join(cluster.share(Path::new(RCX))), packages.join("bin/rcx"))
        .unwrap();
    packages
}

fn alone(folder: &Path, script: &str, variables: &[(&str, &str)]) -> Finished {
    let mut run = rcx();
    run.current_dir(folder).env_remove("PYTHONPATH").envs(variables.iter().copied());
    run.args(["run", "-n", "1", SYSTEM_PYTHON, "-c", script]).finish().success()
}

#[test]
fn the_package_works_on_hosts_that_have_nothing_installed() {
    let cluster = Cluster::up(2);
    let program = share(&cluster, "tests/python/arrays.py");
    on_two_hosts(&cluster, &[]).arg(python("torch")).arg(program).finish().success();
    let example = share(&cluster, "examples/python/fit.py");
    let run = on_two_hosts(&cluster, &[]).args([SYSTEM_PYTHON, &example]).finish().success();
    assert_eq!(run.stdout, FOUND);
}

#[test]
fn an_installed_package_works_under_other_launchers_and_gives_way_under_rcx() {
    let cluster = Cluster::up(2);
    let packages = install_as_wheel(&cluster);
    let example = share(&cluster, "examples/python/fit.py");
    let torchrun = "/usr/bin/torchrun --redirects=9:1 --tee=9:1 --nproc_per_node=3 --no_python";
    for launcher in ["mpiexec.mpich -n 3 -host host1:2,host2:1", torchrun] {
        let mut run = cluster.on(1, "env");
        run.args(launcher.split(' ')).args([SYSTEM_PYTHON, &example]);
        assert_eq!(run.env("PYTHONPATH", &packages).finish().success().stdout, FOUND);
    }
    cluster.slurm();
    let mut srun = cluster.in_slurm("srun");
    // The ranks prove themselves by a key in the home directory, which the hosts must share.
    srun.args(["-N2", "-n3", "env"]).arg(format!("HOME={}", cluster.shared().display()));
    srun.args([SYSTEM_PYTHON, &example]).env("PYTHONPATH", &packages);
    assert_eq!(srun.finish().success().stdout, FOUND);
    // An installed package comes after PYTHONPATH. This one stands for another version.
    fs::write(packages.join("_rcx/__init__.py"), "raise ImportError").unwrap();
    let script = "import sys; sys.path.append('packages'); import rcx
print(rcx.world().size, 'packages' in rcx.__file__)";
    let run = on_two_hosts(&cluster, &[]).args([SYSTEM_PYTHON, "-c", script]).finish().success();
    assert_eq!(run.stdout, "3 True\n".repeat(3));
}

#[test]
fn a_users_own_modules_and_paths_keep_working() {
    let folder = scratch();
    let write = |path: &str, text: &str| {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    };
    write("own/sitecustomize.py", "print('customized')");
    write("own/rcx.py", "name = 'on the path'");
    let script = "import rcx; print(rcx.name)";
    let run = alone(folder.path(), script, &[("PYTHONPATH", "own")]);
    assert_eq!(run.stdout, "customized\non the path\n");

    write("later/sitecustomize.py", "print('also customized')");
    let later = format!("PYTHONPATH=$PYTHONPATH:later {SYSTEM_PYTHON} -c 'import rcx'");
    let mut run = rcx();
    run.current_dir(folder.path()).args(["run", "-n", "1", "sh", "-c", &later]);
    assert_eq!(run.finish().success().stdout, "also customized\n");

    write("installed/rcx/__init__.py", "from .part import name");
    write("installed/rcx/part.py", "name = 'installed'");
    let run =
        alone(folder.path(), &format!("import site; site.addsitedir('installed'); {script}"), &[]);
    assert_eq!(run.stdout, "installed\n");

    write("rcx/part.py", "name = 'in a plain directory'");
    let run = alone(folder.path(), "import rcx.part; print(rcx.part.name, rcx.world().size)", &[]);
    assert_eq!(run.stdout, "in a plain directory 1\n");
}

#[test]
fn a_programs_own_path_keeps_the_package() {
    let folder = scratch();
    let script =
        "import os, rcx; print(rcx.world().size, *map(os.getenv, ['LOCAL_SIZE', 'CROSS_SIZE']))";
    let file = format!(
        "programs:\n  - {{hosts: {{localhost: 1}}, env: {{PYTHONPATH: own}}, command: [{SYSTEM_PYTHON}, size.py]}}\n"
    );
    fs::write(folder.path().join("size.py"), script).unwrap();
    fs::write(folder.path().join("job.yaml"), file).unwrap();
    let run = rcx().current_dir(folder.path()).args(["run", "job.yaml"]).finish().success();
    assert_eq!(run.stdout, "1 1 1\n");
}

#[test]
fn frameworks_are_adapted_and_nothing_else_changes() {
    let cluster = Cluster::up(2);
    let program = share(&cluster, "tests/python/hooks.py");
    on_two_hosts(&cluster, &[]).arg(frameworks_python()).arg(program).finish().success();
}

#[test]
fn an_exit_completes_started_calls_unless_the_program_has_failed() {
    let run = |last: &str| {
        let script = format!(
            "import array, rcx, sys, time
world, value = rcx.world(), array.array('i', [1] * 1_000_000)
if world.rank == 1:
    world.recv(bytearray(), 0)
    world.all_reduce(value)
    print(value[-1])
else:
    world.recv(bytearray(), tag=7, async_op=True)
    world.all_reduce(value, async_op=True)
    {last}"
        );
        rcx().args(["run", "-n", "2", SYSTEM_PYTHON, "-c", &script]).finish()
    };
    assert_eq!(run("world.send(b'', 1)").success().stdout, "2\n");
    run("sys.exit(3)").exits(3);
}

fn pytorch_passes(python: PathBuf, flags: &[&str], backend: &str) {
    let cluster = Cluster::up(2);
    let program = share(&cluster, "tests/python/pytorch.py");
    let mut run = on_two_hosts(&cluster, flags);
    run.arg(python).args([&program, backend, "cpu"]).finish().success();
}

#[test]
fn pytorch_trains_on_the_back_end() {
    // From 2.16 the back end is another class.
    pytorch_passes(python("torch"), &[], "rcx");
    pytorch_passes(newest_python(), &[], "rcx");
}

#[test]
fn the_newest_pytorch_trains_on_rcx_in_place_of_gloo() {
    pytorch_passes(newest_python(), &["--runtime", "rcx"], "gloo");
}

/// NCCL does not start without a GPU, so a back end of the program's own stands for it.
#[test]
fn a_group_that_mixes_gloo_with_another_back_end_runs_its_half_on_rcx() {
    let script = "import torch, torch.distributed as dist
dist.Backend.register_backend('other', lambda store, rank, size, timeout: dist.ProcessGroupGloo(store, rank, size), devices=['cuda'])
dist.init_process_group('cpu:gloo,cuda:other')
value = torch.ones(2)
dist.all_reduce(value)
print(value.tolist(), flush=True)
dist.monitored_barrier()
dist.all_reduce(torch.ones(1 + dist.get_rank()))";
    let cluster = Cluster::up(2);
    let mut run = on_two_hosts(&cluster, &["--runtime", "rcx"]);
    let run = run.arg(newest_python()).args(["-c", script]).finish();
    assert_eq!(run.says("rcx: mismatched calls").stdout.matches("[3.0, 3.0]").count(), 3);
}

#[test]
fn the_oldest_pytorch_trains_on_rcx_in_place_of_gloo() {
    pytorch_passes(python("oldest-torch"), &["--runtime", "rcx"], "gloo");
}

#[test]
fn a_hang_in_a_script_for_gloo_is_named() {
    let script = "import time, torch, torch.distributed as dist
dist.init_process_group('gloo')
if dist.get_rank() == 1:
    dist.recv(torch.zeros(1), 2)
dist.all_reduce(torch.zeros(5))";
    let cluster = Cluster::up(2);
    let mut run = on_two_hosts(&cluster, &["--runtime", "rcx", "--stall-timeout", "4s"]);
    let run = run.arg(python("torch")).args(["-c", script]).finish().exits(124);
    run.says("allreduce 2 (5 f32, sum) for rank 1").says("a message with tag 0 (4 u8) for rank 2");
}

/// Returns a Python that has PyTorch, JAX, accelerate and Lightning.
fn frameworks_python() -> String {
    install_frameworks(&[])
}

fn install_frameworks(arguments: &[&str]) -> String {
    let mut install = Command::new(Path::new(REPOSITORY).join("scripts/install-frameworks"));
    install.args(arguments).finish().success().stdout.trim().to_owned()
}

/// Asserts that the ranks find each other. Each prints its place, as in `0 of 3`.
fn forms_one_job_on(hosts: [u32; 2], python: &str, script: &str) {
    let cluster = Cluster::up(2);
    let mut run = cluster.rcx();
    run.args(["run", "--hosts", &format!("host1:{},host2:{}", hosts[0], hosts[1])]);
    let run = run.args([python, "-c", script]).finish().success();
    // Gloo's and DeepSpeed's logs start with a bracket.
    let places: Vec<_> = run.sorted_lines().into_iter().filter(|it| !it.starts_with('[')).collect();
    let size = hosts[0] + hosts[1];
    assert_eq!(places, Vec::from_iter((0..size).map(|rank| format!("{rank} of {size}"))));
}

fn forms_one_job(script: &str) {
    forms_one_job_on([2, 1], &frameworks_python(), script);
}

#[test]
fn jax_needs_no_arguments() {
    let script = "import jax
jax.distributed.initialize()
print(jax.process_index(), 'of', jax.process_count())";
    forms_one_job(script);
}

#[test]
fn accelerate_forms_one_job_without_gpus() {
    let script = "import accelerate
state = accelerate.Accelerator()
state.wait_for_everyone()
print(state.process_index, 'of', state.num_processes)";
    forms_one_job(script);
}

#[test]
fn lightning_forms_one_job_unless_the_program_names_its_devices() {
    let script = "import lightning, torch
class Model(lightning.LightningModule):
    def training_step(self, batch):
        return self.line(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
model, trainer = Model(), lightning.Trainer(max_epochs=1, **quiet)
model.line = torch.nn.Linear(1, 1)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 1)))
assert trainer.global_step == 4 and len(model.all_gather(model.line.weight).unique()) == 1
assert lightning.Fabric().world_size == 2 and lightning.Trainer(devices=1, **quiet).world_size == 1
print(trainer.global_rank, 'of', trainer.world_size)";
    forms_one_job_on([1, 1], &frameworks_python(), script);
}

#[test]
#[ignore = "they take over a gigabyte"]
fn tensorflow_and_deepspeed_each_form_one_job() {
    let tensorflow = "import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
assert strategy.reduce('SUM', strategy.run(lambda: tf.constant(rank + 1.0)), axis=None) == 6
print(rank, 'of', strategy.num_replicas_in_sync)";
    let deepspeed = "import deepspeed, torch
# It would compile this extension, which only inference uses.
deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False
model = torch.nn.Linear(4, 1)
config = {'train_micro_batch_size_per_gpu': 2, 'zero_optimization': {'stage': 2}}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]
engine.backward(engine(torch.randn(2, 4)).square().mean())
engine.step()
weights = [None] * 3
torch.distributed.all_gather_object(weights, model.weight.tolist())
assert weights == [weights[0]] * 3
print(engine.global_rank, 'of', engine.world_size)";
    let python = install_frameworks(&["large"]);
    forms_one_job_on([2, 1], &python, tensorflow);
    forms_one_job_on([2, 1], &python, deepspeed);
}

/// Runs the tests that ship with PyTorch, or those whose names hold one of `patterns`.
fn pytorchs_suite(mode: &str, ranks: u32, patterns: &[&str]) -> Command {
    let prefix = rcx().args(["cc", "--prefix"]).finish().success().stdout;
    let mut run = without_settings("unshare");
    run.args(["--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "sh"]).arg(newest_python());
    run.arg(Path::new(REPOSITORY).join("tests/python/torch_suite.py")).arg(mode);
    run.args(patterns.iter().flat_map(|pattern| ["-k", pattern]));
    let packages = fs::canonicalize(prefix.trim()).unwrap().join("python");
    run.env("PYTHONPATH", env::join_paths([packages.join("_startup"), packages]).unwrap());
    run.env("WORLD_SIZE", ranks.to_string());
    run
}

#[test]
fn a_sample_of_pytorchs_own_suite_passes() {
    let sample = [
        "*.test_all_reduce_sum",
        "*.test_sparse_all_reduce_sum",
        "*.test_gather",
        "*any_source_torch_profiler",
        "*logging_data_cpu",
    ];
    pytorchs_suite("replaced", 3, &sample).finish().success().says("Ran 5 tests");
}

#[test]
#[ignore = "it takes several minutes"]
fn the_whole_of_pytorchs_own_suite_passes() {
    // Its tests of subgroups need eight ranks.
    for (mode, ranks, patterns) in
        [("rcx", 3, &[][..]), ("replaced", 3, &[]), ("replaced", 8, &["_group"])]
    {
        assert!(pytorchs_suite(mode, ranks, patterns).status().unwrap().success());
    }
}
