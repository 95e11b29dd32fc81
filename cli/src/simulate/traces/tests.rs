use gleaner_policy::fleet::energy::interpolate;

use super::{super::table::decode, *};

fn trace(text: &str) -> Vec<(f64, f64)> {
    let (mut traces, warnings) = parse("t", text, &["a"]).unwrap_or_else(|error| panic!("{text:?}: {error:#}"));
    assert_eq!(warnings, [""; 0]);
    traces.remove("a").unwrap()
}

#[test]
fn one_trace_is_read_however_it_was_saved() {
    let wide: Vec<u8> = "\u{feff}Time\ta\r\n0\t1.5\r\n60\t1200\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spellings: [&[u8]; 11] = [
        b"time_s,service,requests_per_s\n60,a,1200\n0,a,1.5\n30,b,#N/A\n",
        b"sep=;\r\nLoad \xe9t\xe9;;\r\n\r\nService;Time;Rate\r\na;0;1,5\r\n;;\r\na;60;1.200\r\n",
        b"\xef\xbb\xbf\"Time\",\"a\"\n2030-01-01 23:59:30,1.5\n2030-01-02 00:00:00,\n2030-01-02 00:00:30,\"1,200\"",
        b"timestamp,a\n2030-01-01T01:00:00+01:00,1.5\n2030-01-01T00:01:00Z,1.2e3",
        b"timestamp,a\n2030/01/01 01:00:00+01:00,1.5\n2030/01/01 00:01:00 UTC,1 200",
        b"time,a,remarks\n1900000000000,1.5,checked\n1900000060000,1200,",
        b"Time,a\n0,1.50 req/s\n60,1.20K req/s\n",
        b"Date:,2024-03-04\n\ntime_s,a\n0,1.5\n# the peak\n#30,7\n60,1200\n",
        b"time,a,gpus\n0,1.500,\"0,1\"\n60,1200,\"0,1\"\n",
        br#"{"data":{"result":[{"metric":{"job":"a"},"values":[[100,"1.5"],[130,"NaN"],[160,"1200"]]}]}}"#,
        &wide,
    ];
    for bytes in spellings {
        assert_eq!(trace(&decode(bytes).unwrap()), [(0.0, 1.5), (60.0, 1200.0)]);
    }
}

#[test]
fn a_series_has_no_load_where_its_file_has_none() {
    let rates = |text: &str| {
        let (traces, warnings) = parse("t", text, &["a", "b"]).unwrap();
        assert!(warnings[0].starts_with("t: a has no samples from"), "{warnings:?}");
        [300.0, 3600.0, 6900.0].map(|time| interpolate(&traces["a"], time))
    };
    assert_eq!(rates("time,a,b\n0,,1\n6600,9,1\n7200,9,1"), [0.0, 0.0, 9.0]);
    assert_eq!(rates("time,service,rate\n0,a,9\n600,a,9\n0,b,1\n7200,b,1"), [9.0, 0.0, 0.0]);
    assert_eq!(rates("time,a\n0,9\n600,9\n1200,\n6600,9\n7200,9"), [9.0, 0.0, 9.0]);
    assert_eq!(
        rates(r#"[{"metric":{"job":"a"},"values":[[0,"9"],[600,"9"],[6600,"9"],[7200,"9"]]}]"#),
        [9.0, 0.0, 9.0]
    );
    assert_eq!(rates("time,a\n0,\n600,9\n7800,9"), [9.0; 3]);
    // A table that just has no rows for a while may have been written by hand.
    assert_eq!(rates("time,a\n0,9\n60,9\n120,9\n180,9\n240,9\n7200,9"), [9.0; 3]);
    assert_eq!(trace("time,a\n0,5\n1799,5\n1800,25\n3600,25").len(), 4);
}

#[test]
fn a_bad_trace_names_the_line_and_the_cause() {
    let cases = [
        ("time,a\n0,1\n\n60,lots", "t:4: a is \"lots\""),
        ("time,service,rate\n0,a,", "t:2: rate is \"\""),
        ("time,a\n0,-1", "t:2: a is \"-1\""),
        ("time,a\n0,950 req/m", "t:2: a is \"950 req/m\""),
        ("time,a\n0,1,5", "t:2: it has 3 cells"),
        ("time,b,a\n0,1,2\n60,2", "t:3: it has only 2"),
        ("time,a,A\n0,1,2", "two columns are named a"),
        ("time,a\n#REF!,1\n60,1", "t:2: the time \"#REF!\""),
        ("service,time,rate\na,0,1\n#N/A,60,1", "t:3: \"#N/A\" is not a service"),
        ("time,a\n01/02/2030 10:00,1", "t:2: the time \"01/02/2030 10:00\""),
        ("time,a\n1900000000,1\n1900000060000,1", "t:3: the time \"1900000060000\" is not of the same kind"),
        ("time,a\n2030-01-01 10:00,1\n2030-01-01 11:00+02:00,1", "t:3: the time"),
        ("time,a\n203001012300,1\n203001020000,1", "t:2: the time 203001012300 may be a date"),
        ("date,a\n46095,1\n46096,1", "t:2: the time 46095 may be a spreadsheet's days"),
        ("time_s,a\n46095.4,1\n46095.5,1", "save them as dates"),
        ("time,a\n0,1\n0,2", "a: it has two rates"),
        ("time,service,rate\n0,a,1\n60,A.,1", "spell a service one way"),
        ("time;a\n0;1.200\n60;900", "t:2: a is \"1.200\", which may have a decimal mark or"),
        ("time\ta\n0\t1.200\n60\t900", "t:2: a is \"1.200\", which may"),
        ("time;a\n0;1,500\n60;950", "t:2: a is \"1,500\", which may"),
        ("time;a\n0;1,5\n60;2.5\n120;1,500", "t:4: a is \"1,500\", which may"),
        ("when,a\n0,1", "no header row has a column named time_s"),
        ("time,a\n", "t has no samples"),
        (r#"{"data":{"result":[{"metric":{},"value":[1,"1"]}]}}"#, "use query_range"),
        (r#"[{"metric":{"__name__":"requests_total","job":"a"},"values":[[1,"1"]]}]"#, "is a counter"),
    ];
    for (text, expected) in cases {
        let error = format!("{:#}", parse("t", text, &["a"]).unwrap_err());
        assert!(error.contains(expected), "{text:?}: {error}");
    }
}
