//! What a job that nobody watches leaves for other tools: metrics, a command on failure, its status
//! and its trace.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::support::{REPOSITORY, Run, scratch};

fn promtool() -> Command {
    let mut install = Command::new(Path::new(REPOSITORY).join("scripts/install-promtool"));
    Command::new(install.finish().success().stdout.trim())
}

/// Prometheus's own parser and linter must accept the text.
pub fn check_metrics(text: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    promtool().args(["check", "metrics"]).start_with(file.reopen().unwrap()).finish().success();
}

#[test]
fn metrics_parse_end_with_the_exit_code_and_feed_the_dashboard() {
    let folder = scratch();
    let file = folder.path().join("job.prom");
    for code in [3, 0] {
        let flags = format!("-n 2 --metrics {}", file.display());
        shell(&flags, &format!("exit {code}")).finish().exits(code);
        let text = fs::read_to_string(&file).unwrap();
        check_metrics(&text);
        let has = |start: &str, end: &str| {
            text.lines().any(|it| it.starts_with(start) && it.ends_with(end))
        };
        assert!(has("rcx_job_exit_code{", &format!("}} {code}")), "{text}");
        assert!(
            has("rcx_job_state{", "state=\"ended\"} 1") && has("rcx_rank_running{", "} 0"),
            "{text}"
        );
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o644);

    let text = fs::read_to_string(&file).unwrap();
    let dashboard = json(&Path::new(REPOSITORY).join("configs/grafana-dashboard.json"));
    let rule = |panel: &serde_json::Value| {
        let query = panel["targets"][0]["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        let metric = query[query.find("rcx_").unwrap()..].split('{').next().unwrap();
        assert!(text.contains(&format!("# TYPE {metric} ")), "{metric}");
        serde_json::json!({"record": "panel", "expr": query})
    };
    let rules: Vec<_> = dashboard["panels"].as_array().unwrap().iter().map(rule).collect();
    fs::write(&file, serde_json::json!({"groups": [{"name": "all", "rules": rules}]}).to_string())
        .unwrap();
    promtool().args(["check", "rules", "--lint=none"]).arg(&file).finish().success();
}

#[test]
fn metrics_replace_no_other_file() {
    let folder = scratch();
    fs::write(folder.path().join("train.py"), "print()").unwrap();
    let refused = |path: &str| {
        shell(&format!("-n 1 --metrics {path}"), "touch ran").current_dir(&folder).finish().exits(2)
    };
    refused("train.py").says("--metrics would overwrite train.py");
    refused("missing/job.prom").says("cannot write missing/job.prom for --metrics");
    assert!(!refused("missing/job.prom").stderr.contains(".rcx-metrics"));
    refused(".").says("name an ordinary file");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn the_failure_command_gets_each_failed_attempts_report_before_the_next_attempt() {
    let folder = scratch();
    let hook = "cp \"$RCX_REPORT\" report-$RCX_ATTEMPT; echo noted; exit 9";
    let line = "[ $RCX_ATTEMPT = 2 ] && exec cat report-1; echo '$(touch pasted)' >&2; exit 3";
    let mut job = run("-n 1 --restarts 2");
    job.current_dir(&folder).args(["--on-failure", hook, "sh", "-c", line]);
    let job = job
        .finish()
        .success()
        .says("noted\nrcx: warning: the --on-failure command exited with code 9");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&job.stdout).unwrap()["attempt"], 1);
    assert_eq!(json(&folder.path().join("report-0"))["exit_code"], 3);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn the_failure_command_runs_after_a_timeout_and_can_be_interrupted() {
    let mut job = run("-n 1 --timeout 500ms");
    let job = job.args(["--on-failure", "echo hooked; sleep 1000", "sleep", "1000"]).start();
    job.wait_for("hooked", 1);
    job.signal(Signal::SIGTERM);
    job.finish().exits(124).says("the --on-failure command was killed by SIGTERM");
}

#[test]
fn an_ended_jobs_status_has_its_attempt_and_cause() {
    let (folder, name) = (scratch(), format!("ended-{:x}", fastrand::u64(..)));
    let finish = |command: &mut Command| command.env("XDG_STATE_HOME", folder.path()).finish();
    let flags = format!("-n 2 --detach --restarts 1 --name {name}");
    finish(&mut shell(&flags, "[ $RANK = 0 ] || exit 7")).success();
    finish(rcx().args(["wait", &name])).exits(7);
    let text = finish(rcx().args(["status", &name])).success().stdout;
    assert!(text.contains("ended with exit code 7, in attempt 1\n  rank 1 on "), "{text}");
    let status = finish(rcx().args(["status", "--json", &name])).success().stdout;
    let status = &serde_json::from_str::<serde_json::Value>(&status).unwrap()["jobs"][0];
    assert_eq!(
        (&status["cause"]["rank"], &status["stragglers"]),
        (&1.into(), &serde_json::json!([]))
    );
}

#[test]
fn a_trace_lines_up_a_host_whose_clock_is_an_hour_ahead() {
    let folder = scratch();
    let source = Path::new(REPOSITORY).join("tests/programs/skewed_clock.c");
    let mut build = Command::new("cc");
    build
        .current_dir(&folder)
        .args(["-shared", "-fPIC", "-o", "ahead.so"])
        .arg(source)
        .finish()
        .success();
    let preload = folder.path().join("ahead.so");
    let rsh = format!("sh -c '[ $0 = right ] || export LD_PRELOAD={}; exec sh'", preload.display());
    let mut job = run("--hosts right:1,ahead:1 --trace trace.json");
    job.current_dir(&folder).env("RCX_CACHE_DIR", folder.path()).args(["--rsh", &rsh]);
    job.args(["sh", "-c", "date +%s; exec \"$0\" none 0"]).arg(program("misbehave"));
    let job = job.finish().success();
    let clocks: Vec<i64> = job.stdout.lines().filter_map(|it| it.parse().ok()).collect();
    assert!(clocks[0].abs_diff(clocks[1]) > 3000, "{clocks:?}");

    let trace = json(&folder.path().join("trace.json"));
    let [right, ahead] = [1, 2].map(|process| {
        let mut spans = trace.as_array().unwrap().iter().filter(|it| it["name"] == "allreduce");
        spans.rfind(|it| it["pid"] == process).unwrap()["ts"].as_f64().unwrap()
    });
    assert!((right - ahead).abs() < 5e6, "{right} and {ahead} microseconds");
}
