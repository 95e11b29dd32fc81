//! The governor on a made-up card and a made-up workload, both unlike those that it was tuned on.

use std::time::Duration;

use gleaner_policy::clocks::{
    Clock,
    profile::Target,
    sweep::{Pass as SweepPass, Recorder, Sweep},
};

use crate::{
    card::{Card, Pass, Shape},
    one_gpu::Bench,
    replay::{self, Replay},
    targets,
    traces::{Request, Trace},
};

const BUDGET: u32 = 2048;

/// A small model on a quick card, whose voltage rises from half of its top clock.
fn card() -> Card {
    let pass = |mhz: u32, tokens: u32, context: u32| {
        let share = f64::from(mhz) / 1980.0;
        let seconds = (0.003 + 0.0005 / share).max(f64::from(tokens) * 3e-5 / share) + f64::from(context) * 2e-8;
        let watts = 120.0 + 500.0 * share * (0.5 + share.max(0.5) / 2.0).powi(2);
        Pass { shape: Shape { tokens, context }, mhz, seconds, joules: seconds * watts }
    };
    let shapes = [1, 128, 256, 2048].into_iter().flat_map(|tokens| [(tokens, 0), (tokens, 100_000)]);
    let passes = shapes.flat_map(|(tokens, context)| (4..=22).map(move |step| pass(step * 90, tokens, context)));
    Card::new(&passes.collect::<Vec<_>>(), &[(200.0, 70.0), (1000.0, 75.0), (1980.0, 120.0)]).unwrap()
}

/// Prompts are log-normal about 1,500 tokens, and answers even up to 600.
fn lengths() -> Trace {
    let mut random = fastrand::Rng::with_seed(5);
    let request = |_| {
        let normal = (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        Request { at: 0.0, prompt: (1500.0 * (0.7 * normal).exp()) as u32, output: random.u32(20..600) }
    };
    Trace { requests: (0..5000).map(request).collect(), end: 0.0 }
}

#[test]
fn a_fixed_clock_uses_what_its_measurements_say() {
    let card = card();
    let trace = Trace { requests: vec![Request { at: 0.0, prompt: 2048, output: 2 }], end: 1.0 };
    let score = Replay { card: &card, trace: &trace, targets: &targets((60, 11)), budget: BUDGET }.stock();
    let (prefill, decode) = (2048.0 * 3e-5, 0.0035 + 2049.0 * 2e-8);
    let expected = (prefill + decode) * 620.0 + (1.0 - prefill - decode) * 120.0;
    assert!((score.joules / expected - 1.0).abs() < 0.005, "{score:?}");
    assert_eq!(Vec::from_iter(score.late_shares()), [1.0, 0.0]);
}

#[test]
fn it_keeps_the_targets_and_nears_the_best_fixed_clock() {
    let (card, lengths) = (card(), lengths());
    let whole = [Target { metric: gleaner_policy::clocks::profile::Metric::Latency, ..targets((11_000, 0))[0] }];
    let cases: [(f64, &[Target]); 4] =
        [(0.3, &targets((450, 120))[..1]), (2.0, &targets((800, 90))), (6.0, &targets((1500, 120))), (2.0, &whole)];
    for (rate, targets) in cases {
        let trace = lengths.poisson(1, 1800.0, |_| rate);
        let replay = Replay { card: &card, trace: &trace, targets, budget: BUDGET };
        let (stock, (_, fixed), ours) = (replay.stock(), replay.best_fixed().unwrap(), replay.governed());
        let savings = [&ours, &fixed].map(|score| score.saving_pct(&stock));
        assert!(ours.keeps_targets() && savings[0] > 0.75 * savings[1], "{rate}: {ours:?}, {savings:?}");
    }
}

#[test]
fn it_keeps_the_targets_of_a_server_that_has_no_gauges_and_counts_no_prompts() {
    let (card, trace, targets) = (card(), lengths().poisson(1, 1800.0, |_| 2.0), targets((800, 90)));
    let replay = Replay { card: &card, trace: &trace, targets: &targets, budget: BUDGET };
    let mut governor = replay::governor(&card, &targets);
    let ours = replay.run(card.top(), replay::period(&targets), |now, engine| {
        let (mut server, gpu) = engine.read();
        server.tokens.iter_mut().for_each(|it| (it.running, it.cache_usage, it.prompt_tokens) = (None, None, None));
        engine.set_clock(governor.decide(Duration::from_secs_f64(now), server, gpu));
    });
    assert!(ours.keeps_targets() && ours.saving_pct(&replay.stock()) > 10.0, "{ours:?}");
}

#[test]
fn a_capacity_is_near_the_true_one_whether_it_is_learned_or_swept() {
    let (card, lengths, targets) = (card(), lengths(), targets((1500, 120)));
    let truth = Bench { card: &card, budget: BUDGET }.true_capacity(&lengths, &targets);
    let trace = lengths.poisson(1, 900.0, |_| truth * 0.6);
    let replay = Replay { card: &card, trace: &trace, targets: &targets, budget: BUDGET };
    let mut learned = None;
    replay.governed_and(|_, profile| learned = Some(profile));

    // The client keeps one request in flight, and then as many as fill the replica.
    let sweep = Sweep { start: Duration::ZERO, step: Duration::from_secs(8), clocks: 10 };
    let mut recorder = Recorder::new(sweep, &card.supported());
    let mut engine = crate::engine::Engine::new(&card, BUDGET, card.top());
    let (mut sent, mut in_flight) = (lengths.requests.iter(), 0);
    for tick in 0..24_000 {
        let now = f64::from(tick) / 100.0;
        engine
            .run_until(now, &mut |event| in_flight -= u32::from(matches!(event, crate::engine::Event::Answer { .. })));
        let wanted = match sweep.pass_at(Duration::from_secs_f64(now)) {
            Some(SweepPass::OneAtATime) => 1,
            Some(SweepPass::Saturated) => 64,
            _ => 0,
        };
        while in_flight < wanted {
            engine.accept(0, Request { at: now, ..*sent.next().unwrap() });
            in_flight += 1;
        }
        if tick % 37 == 0 {
            let (server, gpu) = engine.read();
            engine.set_clock(
                recorder.observe(Duration::from_secs_f64(now), &server, gpu).map_or(Clock::Default, Clock::Locked),
            );
        }
    }
    let ratios = [learned.unwrap(), recorder.profile().unwrap()].map(|it| it.highest_rate(&targets).unwrap() / truth);
    assert!(ratios.iter().all(|ratio| (0.6..1.1).contains(ratio)), "{ratios:?} of {truth}");
}
