use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// A row is read as its line, and its cell in the column `text` or its fault.
type ReadRow = (u64, Result<String, Fault>);

fn read(content: &[u8]) -> Result<Vec<ReadRow>, Error> {
    let position = |names: &[String]| names.iter().position(|name| name.eq_ignore_ascii_case("text"));
    let reader = Reader::new(decode(content, None)?, |names| position(names).is_some())?;
    let column = position(&reader.names).unwrap_or_default();
    let text = |row: &Row| String::from_utf8_lossy(&row.cells[column]).into_owned();
    reader.map(|row| row.map(|row| (row.line, row.fault.clone().map_or_else(|| Ok(text(&row)), Err)))).collect()
}

fn texts(content: &str) -> Vec<String> {
    let rows = read(content.as_bytes()).unwrap_or_else(|error| panic!("{content:?}: {error}"));
    rows.into_iter().map(|(_, text)| text.unwrap()).collect()
}

#[test]
fn a_named_encoding_does_not_change_text_that_is_marked_or_named_as_utf8() {
    let decoded = |content: &[u8], encoding| {
        let mut text = Vec::new();
        decode(content, Some(encoding)).unwrap().read_to_end(&mut text).unwrap();
        text
    };
    assert_eq!(decoded(b"caf\xe9", encoding_rs::WINDOWS_1252), b"caf\xc3\xa9");
    assert_eq!(decoded(b"\xef\xbb\xbfcaf\xc3\xa9", encoding_rs::WINDOWS_1252), b"caf\xc3\xa9");
    assert_eq!(decoded(b"caf\xe9", encoding_rs::UTF_8), b"caf\xe9");
}

#[test]
fn titles_above_the_header_are_skipped() {
    let titles = [
        "My export\n",
        "Reviews, March\n",
        "Reviews, March\n\n",
        "Report,\n,\n",
        "Date:,2024-03-04\n",
        "Author,Jane\nExported,2024-03-04\n\n",
        "Text\n\n",
        "Text\n",
        "Text:,all of it\nReviews, text\n\n",
        "# id,text\n",
        "sep=,\n",
        "The 5\" range\n",
    ];
    for title in titles {
        assert_eq!(texts(&format!("{title}id,text\n1,a\n2,b\n")), ["a", "b"], "{title:?}");
    }
    assert_eq!(texts("My export\n\ntext\na, b\nc\n"), ["a, b", "c"]);
}

#[test]
fn a_row_of_data_is_never_the_header() {
    let tables = [
        ("id,type,content\n1,text,hello\n2,image,cat.png\n", 2),
        ("type,content\ntext,hello\nimage,cat.png\n", 2),
        ("type,content\n\ntext,hello\n\nimage,cat.png\n", 3),
        ("type,content,note\nimage,cat.png,\ntext,hello,\nimage,dog.png,\n", 3),
        ("type,content\ntext,hello,world\nimage,cat.png\n", 2),
        ("Export\n\nid, type\n1, text\n2, image\n", 4),
        ("#,type\n1,text\n2,image\n", 2),
        ("id;tags\nx;a,text,b\ny;c,d,e\n", 2),
        ("id,content\n1,\"one\n\ntext\ntwo\"\n", 4),
        ("content\nhello\ntext\nworld\n", 3),
        ("content\nhello\nText,Image\nworld\n", 3),
        ("text\nhello\nText,Image\nred,green\n", 3),
        ("1,text,hello\n2,image,cat.png\n", 1),
    ];
    for (table, expected) in tables {
        let outcome = read(table.as_bytes());
        assert!(matches!(outcome, Err(Error::UnclearHeader { line, .. }) if line == expected), "{table:?} {outcome:?}");
    }
    assert_eq!(texts("text\nhello\nText,Image\nworld\n"), ["hello", "Text,Image", "world"]);
    assert_eq!(texts("text,2024\nText,x\nb,y\n"), ["Text", "b"]);
}

#[test]
fn a_joined_file_whose_columns_are_in_another_order_stops_the_reader() {
    assert!(matches!(read(b"title,text\na,b\ntext,title\nc,d\n"), Err(Error::ReorderedHeader(3))));
    assert_eq!(texts("title,text\ntext,text\n"), ["text"]);
}

#[test]
fn cells_keep_their_line_endings_and_their_own_quotes() {
    assert_eq!(texts("id,text\r\n1,\"a\r\nb\rc\nd\"\r\n2,\"Yes\" she said\r\n"), ["a\r\nb\rc\nd", "\"Yes\" she said"]);
    assert_eq!(texts("id,text\n1,\"Thanks\nBest, John\"\nx1,\"Hi\nyes,no\"\n"), ["Thanks\nBest, John", "Hi\nyes,no"]);
    assert_eq!(texts("text,label\n\"Hi John,\nthanks\",pos\n"), ["Hi John,\nthanks"]);
    assert_eq!(texts("id, text\n1, a\n2, \"b, c\"\n"), ["a", "b, c"]);
    assert_eq!(texts("id,text\n1, a \n"), [" a "]);
    assert_eq!(texts("text\na\n\"\"\n\ntext\n"), ["a", "", "text"]);
    assert_eq!(texts("id,text,\n1,a\n,,\n\u{feff}\"id\",text,\n2,b,,\n\x1a"), ["a", "b"]);
}

#[test]
fn a_row_that_could_be_read_two_ways_has_a_fault_and_the_rest_go_on() {
    let rows = read(b"title\r\nid,text,n\r\n\r\n1,a\r\n2,b,c,d\r3,\"say \\\"hi\\\"\",x\n4,e,").unwrap();
    let expected = [
        (4, Err(Fault::TooFewCells { cells: 2, columns: 3 })),
        (5, Err(Fault::TooManyCells { cells: 4, columns: 3 })),
        (6, Err(Fault::LoneQuote)),
        (7, Ok("e".into())),
    ];
    assert_eq!(rows, expected);
}

#[test]
fn every_row_between_two_stray_quotes_is_counted() {
    let tables = [
        "id,text\n1,\"Great phone\n2,ok\n3,screen is 6\"\n4,last\n",
        "text;label\n\"Great phone;pos\nok;neg\nscreen is 6\";pos\nlast;neg\n",
        "id\ttext\n1\t\"Hello\n2\tok\n3\ta 5\" nail\n4\tlast\n",
        "id,text\n1,\"Great phone\n2,ok\n3,\"fine\"\n4,last\n",
    ];
    let fault = || Err(Fault::RunOnQuote { first: 2, last: 4 });
    for table in tables {
        let expected = [(2, fault()), (3, fault()), (4, fault()), (5, Ok("last".into()))];
        assert_eq!(read(table.as_bytes()).unwrap(), expected, "{table:?}");
    }
    assert!(matches!(read(b"id,text\n1,a\n2,\"open\n3,b\n"), Err(Error::OpenQuote(3))));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_quoted_texts_come_back(rows in prop::collection::vec("[a-c\u{e9},;\t|\"\r\n ]{0,12}", 1..8), delimiter in "[,;|]") {
        let lines = rows.iter().map(|text| format!("1{delimiter}\"{}\"\n", text.replace('"', "\"\"")));
        prop_assert_eq!(texts(&format!("id{delimiter}text\n{}", lines.collect::<String>())), rows);
    }
}
