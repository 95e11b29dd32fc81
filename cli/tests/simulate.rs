//! `gleaner simulate`, as a user runs it.

use std::{fs, process::Command};

use serde_json::Value;

const SCENARIO: &str = "curves: curves.csv
trace: rates.csv
host: {idleWatts: 200, loadWatts: 100, offWatts: 10, bootSeconds: 0}
servers:
  - {gpu: a, count: 4, capacity: {m: 100}}
services:
  - {name: s, model: m}
";
const CURVES: &str = "policy,model,gpu,requests_per_s,server_gpu_watts\ndefault,m,a,0,100\ndefault,m,a,100,300\nscale,m,a,0,50\nscale,m,a,100,250";

const PROFILE: &str = "apiVersion: gleaner.dev/v1alpha1
kind: ModelProfile
metadata: {name: llm}
spec:
  gpus:
    - product: a
      idleWatts: 50
      tokens:
        prompts: [{tokens: 1000}]
        outputs: [{tokens: 200}]
        maxSequences: 256
        steps:
          - {clockMHz: 900, decode: 24ms, perSequence: 0.1ms, fullStep: 75ms, promptTokensPerSecond: 6700, watts: 150}
          - {clockMHz: 1400, decode: 20ms, perSequence: 0.1ms, fullStep: 50ms, promptTokensPerSecond: 10000, watts: 300}
";

/// Runs a simulation, and returns what it printed and its report, or its error.
fn simulate(scenario: &str, rates: &str) -> Result<(Value, String), String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("s.yaml", scenario), ("curves.csv", CURVES), ("llm.yaml", PROFILE), ("rates.csv", rates)] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let arguments = ["simulate", "s.yaml", "--output", "json", "--report", "r.html"];
    let output = Command::new(env!("CARGO_BIN_EXE_gleaner")).args(arguments).current_dir(&folder).output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8(output.stderr).unwrap());
    }
    let mut printed: Value = serde_json::from_slice(&output.stdout).unwrap();
    Ok((printed["policies"].take(), fs::read_to_string(folder.path().join("r.html")).unwrap()))
}

#[test]
fn an_hour_of_steady_load_uses_what_arithmetic_says() {
    let (policies, _) = simulate(SCENARIO, "time,s\n0,100\n3600,100").unwrap();
    let watts = |name: &str| (policies[name]["kwh"].as_f64().unwrap() * 1e3).round();
    // Two servers run at half load and two are off. With no headroom, one runs at full load and three are off.
    assert_eq!(["static", "autoscale"].map(watts), [2.0 * (200.0 + 50.0 + 200.0) + 20.0; 2]);
    assert_eq!(["hierarchical", "optimum", "gleaner"].map(watts), [2.0 * (200.0 + 50.0 + 150.0) + 20.0; 3]);
    assert_eq!(watts("floor"), 200.0 + 100.0 + 250.0 + 30.0);
}

#[test]
fn a_boot_costs_time_and_the_planner_cannot_see_ahead() {
    let slow = SCENARIO.replace("bootSeconds: 0", "bootSeconds: 180");
    let (jump, _) = simulate(&slow, "time,s\n0,50\n1799,50\n1800,250\n3600,250").unwrap();
    for name in ["autoscale", "gleaner"] {
        // For three minutes, one server takes 100 of the 250.
        assert_eq!(jump[name]["servedShare"], 1.0 - 3.0 * 150.0 / (30.0 * 300.0), "{name}");
    }
    assert_eq!([&jump["optimum"]["servedShare"], &jump["autoscale"]["starts"]], [&Value::from(1.0), &3.into()]);
    let (ramp, _) = simulate(&slow, "time,s\n0,40\n1800,40\n3000,300\n3600,300").unwrap();
    assert!(ramp["gleaner"]["servedShare"] == 1.0 && ramp["autoscale"]["servedShare"] != 1.0, "{ramp}");
}

#[test]
fn lent_cores_take_the_place_of_servers() {
    let scenario = format!("{SCENARIO}surplus: {{cores: 50, wattsPerCore: 5, coreSeconds: {{m: 0.1}}}}");
    let (policies, _) = simulate(&scenario, "time,s\n0,100\n3600,100").unwrap();
    assert_eq!((policies["gleaner"]["kwh"].as_f64().unwrap() * 1e3).round(), 4.0 * 10.0 + 10.0 * 5.0);
}

#[test]
fn names_stay_text_in_the_report() {
    let (_, page) = simulate(&SCENARIO.replace("name: s", "name: '<script>', trace: s"), "time,s\n0,1\n600,9").unwrap();
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("NaN"));
}

#[test]
fn a_bad_scenario_names_the_file_the_line_and_the_cause() {
    let cases = [
        ("count: 4", "count: -4", "s.yaml:5: servers[0].count"),
        ("idleWatts", "idlewatts", "s.yaml:3: host: unknown field `idlewatts`"),
        ("m: 100", "m: 0", "s.yaml:5: servers[0].capacity.m: invalid value"),
        ("m: 100", "m: 200", "s.yaml:7: s: the curves of m on a end at 100"),
        ("model: m", "model: x", "s.yaml:7: s: no server has a capacity for the model x"),
        ("name: s", "name: t", "s.yaml:7: t: rates.csv has no trace named t; it has s"),
        ("m: 100", "m: 100, n: 5", "s.yaml:5: no service and no curve has the model n"),
        ("gpu: a", "gpu: b", "curves.csv has no default curve for m on b"),
        ("trace: rates", "trace: missing", "s.yaml:2: cannot read missing.csv"),
        ("host:", "scoreFromSeconds: 600\nhost:", "s.yaml:3: nothing is left to score"),
        ("host:", "version: 2\nhost:", "s.yaml:3: this release reads up to version 1"),
    ];
    for (from, to, expected) in cases {
        let error = simulate(&SCENARIO.replace(from, to), "time,s\n0,1\n600,1").unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn with_no_argument_it_runs_the_example() {
    let output = Command::new(env!("CARGO_BIN_EXE_gleaner")).arg("simulate").output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let kwh = |name| {
        table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<f64>().ok()).unwrap()
    };
    assert!(kwh("gleaner") < kwh("hierarchical") && kwh("hierarchical") < kwh("autoscale"), "{table}");
}

#[test]
fn an_llm_service_is_packed_and_slowed_as_far_as_its_token_targets_allow() {
    let watts = |gap: &str| {
        let scenario = format!(
            "trace: rates.csv
host: {{idleWatts: 0}}
servers: [{{gpu: a, count: 1, replicas: 4}}]
services: [{{name: s, profile: llm.yaml, slo: [{{metric: InterTokenLatency, target: {gap}}}]}}]"
        );
        let (policies, _) = simulate(&scenario, "time,s\n0,4\n3600,4")?;
        Ok::<_, String>(
            ["static", "gleaner"].map(|name| (policies[name]["kwh"].as_f64().unwrap() * 1e2).round() * 10.0),
        )
    };
    // At the stock clock four GPUs are all but always busy. Gleaner parks three.
    assert_eq!([watts("100ms"), watts("70ms")], [Ok([1190.0, 300.0]), Ok([1190.0, 450.0])]);
    assert!(watts("10ms").unwrap_err().contains("no server keeps its targets at any load"));
}

/// A busy server draws 550 W, and each of the others 10 W.
const BUSY_DAY: &str = "time,s\n0,300\n86400,300";

#[test]
fn gleaner_alone_keeps_to_a_limit_in_its_window_and_training_counts() {
    let budget = "trainingWatts: 1000\npowerBudget: {timeZone: Asia/Tokyo, schedule: [{from: '06:00', until: '12:00', watts: 2200}]}";
    let (policies, _) = simulate(&format!("{SCENARIO}{budget}"), BUSY_DAY).unwrap();
    let figure = |policy: &str, key: &str| (policies[policy][key].as_f64().unwrap() * 1e3).round() / 1e3;
    assert_eq!([figure("gleaner", "exceededShare"), figure("autoscale", "exceededShare")], [0.0, 0.25]);
    // Two servers fit, so a third of the load is missed for a quarter of the day.
    assert_eq!(figure("gleaner", "servedShare"), 0.917);

    let later = format!("{SCENARIO}{budget}\nstartTime: 2031-05-01T00:00:00Z\nscoreUntilSeconds: 21600");
    let exceeded = simulate(&later, BUSY_DAY).unwrap().0["autoscale"]["exceededShare"].as_f64().unwrap();
    assert!((exceeded - 0.5).abs() < 1e-6, "{exceeded}");
}

#[test]
fn load_goes_to_other_servers_when_a_group_has_no_power() {
    let racks =
        SCENARIO.replace("servers:", "servers:\n  - {gpu: a, count: 4, capacity: {m: 100}, labels: {rack: one}}");
    let budget = "powerBudget: {groups: [{name: one, nodeSelector: {matchLabels: {rack: one}}, watts: 600}]}";
    let (policies, _) = simulate(&format!("{racks}{budget}"), "time,s\n0,300\n3600,300").unwrap();
    assert_eq!([&policies["gleaner"]["exceededShare"], &policies["gleaner"]["servedShare"]], [0.0, 1.0]);
    assert!(policies["autoscale"]["exceededShare"].as_f64() > Some(0.99));
}

#[test]
fn a_mistake_in_a_power_budget_is_refused_with_its_line() {
    for (budget, expected) in [
        ("{wats: 9}", "s.yaml:8: powerBudget has no field named wats"),
        ("{watts: 9,500}", "s.yaml:8: 500 has no value in powerBudget"),
        ("{watts: }", "s.yaml:8: watts has no value"),
        ("{watts: 0}", "s.yaml:8: watts must be above 0"),
        ("{groups: [{name: g, nodeSelector: {}}]}", "s.yaml:8: the group g needs watts or a schedule"),
        ("{watts: 9, timeZone: Paris}", "s.yaml:8: Paris is not a time zone"),
        ("{schedule: [{from: '25:00', until: '1:00', watts: 9}]}", "is not a time of day"),
        (
            "{groups: [{name: g, watts: 9, nodeSelector: {matchLabels: {a: b}}}]}",
            "s.yaml:8: the group g selects no servers",
        ),
    ] {
        let error = simulate(&format!("{SCENARIO}powerBudget: {budget}"), BUSY_DAY).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
