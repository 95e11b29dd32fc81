use std::io::Write;

use proptest::{prelude::*, test_runner::RngSeed};

use super::text;
use crate::batch::columns::Columns;

const COLUMNS: Columns = Columns { text: "text", query: None, keep: &[], gained: &["embedding"] };

/// Returns each row's line number, with its text or the reason why it has none.
fn read(content: &[u8], extension: &str) -> Result<Vec<(u64, String)>, String> {
    let rows = text::rows(content, extension, COLUMNS, None).and_then(|rows| rows.collect::<anyhow::Result<Vec<_>>>());
    let describe = |row: crate::batch::row::Row| {
        (row.line, row.fields.and_then(|fields| fields.text("text")).unwrap_or_else(|why| format!("! {why}")))
    };
    rows.map(|rows| rows.into_iter().map(describe).collect()).map_err(|error| format!("{error:#}"))
}

fn texts(content: &[u8], extension: &str) -> Vec<String> {
    read(content, extension).unwrap().into_iter().map(|(_, text)| text).collect()
}

fn saved_every_way(text: &str) -> Vec<Vec<u8>> {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    let marked = format!("\u{feff}{text}");
    let mut forms = vec![
        gzip.finish().unwrap(),
        zstd::encode_all(text.as_bytes(), 1).unwrap(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(text, u16::to_le_bytes),
    ];
    forms.extend(
        [
            marked,
            text.replace('\n', "\r\n"),
            text.replace('\n', "\r"),
            text.trim_end().into(),
            format!("\n \n{text}\n\n"),
        ]
        .map(String::into_bytes),
    );
    forms
}

#[test]
fn files_as_people_save_them_give_the_same_rows() {
    let files = [
        ("jsonl", "{\"id\":1,\"text\":\"caf\u{e9}, noir\"}\n{\"TEXT\":\"two\\nlines\"}\n"),
        ("csv", "id,text\n1,\"caf\u{e9}, noir\"\n2,\"two\nlines\"\n"),
        ("csv", "My export;\n\nid; Text \n1;caf\u{e9}, noir\n;\nid; Text \n2;\"two\nlines\";\n"),
        ("csv", "Text\nsep=\t\nid\ttext\n1\tcaf\u{e9}, noir\n2\t\"two\nlines\"\n"),
        ("csv", "text\ncaf\u{e9}, noir\n\"two\nlines\"\n"),
    ];
    for (extension, file) in files {
        for (form, content) in saved_every_way(file).iter().enumerate() {
            let plain: Vec<_> =
                texts(content, extension).iter().map(|it| it.replace("\r\n", "\n").replace('\r', "\n")).collect();
            assert_eq!(plain, ["caf\u{e9}, noir", "two\nlines"], "form {form} of {file:?}");
            assert_eq!(texts(content, ""), texts(content, extension));
        }
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_and_the_rest_go_on() {
    let outline = |content: &[u8], extension| -> Vec<_> {
        read(content, extension).unwrap().into_iter().map(|(line, text)| format!("{line} {text:.20}")).collect()
    };
    assert_eq!(
        outline(
            b"{\"text\":\"a\"}\n\n{\"text\":\n{\"text\":7}\n{\"text\":\"\xe9\"}\n{\"id\":1}\n{\"text\":\"b\"}",
            "jsonl"
        ),
        [
            "1 a",
            "3 ! it is not a JSON o",
            "4 ! its \"text\" is 7, w",
            "5 ! it is not UTF-8; s",
            "6 ! it has no field \"t",
            "7 b"
        ]
    );
    assert_eq!(
        outline(b"title\r\nid,text\r\n\r\n1,\"a\r\nb\"\r\n2,c,d\r\n\r\n3,\xe9\r\n4,e", "csv"),
        ["4 a\r\nb", "6 ! it has 3 cells, an", "8 ! it is not UTF-8; s", "9 e"]
    );
}

#[test]
fn a_column_that_is_not_kept_spoils_nothing() {
    let files: [(&[u8], &str); 2] = [
        (b"id,text,n\xe9,x,x\n1,a,\xe9,2,3\n", "csv"),
        (b"{\"id\":1,\"text\":\"a\",\"n\":\"\xe9\",\"x\":NaN,\"x\":2}", "jsonl"),
    ];
    let keep = ["id".to_owned()];
    for (content, extension) in files {
        let mut rows = text::rows(content, extension, Columns { keep: &keep, ..COLUMNS }, None).unwrap();
        assert_eq!(rows.next().unwrap().unwrap().fields.unwrap().text("text").unwrap(), "a");
    }
    assert_eq!(texts(br#"{"text":"a","text":"b"}"#, "jsonl"), ["! it has two fields named \"text\""]);
}

#[test]
fn a_file_that_cannot_be_read_says_why() {
    let cases: [(&[u8], &str); 5] = [
        (b"id,text\n1,a\n2,\"open\n3,b\n", "line 3 is never closed"),
        (b"id,body\n1,a\n", "no header with a column \"text\""),
        (b"text,id,id\n", "two columns named \"id\""),
        (b"[{\"text\": \"a\"}]", "JSON array"),
        (b"PK\x03\x04..", "Excel"),
    ];
    for (content, cause) in cases {
        let message = read(content, "").unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_give_rows_in_order_or_an_error(
        pieces in prop::collection::vec(prop_oneof![
            prop::sample::select(&["text", "id,text\n", "\"", ",", ";", "\r", "\n", "{\"text\":\"a\"}", "{", "\u{feff}", "\0"][..]).prop_map(|piece| piece.as_bytes().to_vec()),
            prop::collection::vec(any::<u8>(), 0..4),
        ], 0..24),
        extension in prop::sample::select(&["csv", "jsonl", ""][..]),
    ) {
        let lines: Vec<_> = read(&pieces.concat(), extension).unwrap_or_default().into_iter().map(|(line, _)| line).collect();
        prop_assert!(lines.is_sorted_by(|a, b| a < b) && !lines.contains(&0), "{lines:?}");
    }
}
