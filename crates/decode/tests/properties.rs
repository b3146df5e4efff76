//! Decoders against other readers and against the values that were written, across chunks.

use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{Float64Type, Int64Type};
use penstock_decode::{Decoded, Decoder, Error, Layout, Reject, Source, Target};
use penstock_project::{Definitions, SourceFile};
use penstock_timeline::Zone;
use rand::prelude::*;
use serde_json::{Value, json};

type Row = (Option<i64>, Option<String>);

fn decode_with(options: &str, content: &[u8], mut visit: impl FnMut(Decoded)) -> Result<(), Error> {
    let columns = "n BIGINT, s TEXT, o STRUCT<a ARRAY<DOUBLE>, t TIMESTAMP>, d DECIMAL(9, 2), ts TIMESTAMP, j JSON, f DOUBLE";
    let sql = SourceFile::new("test.sql", format!("CREATE TABLE t ({columns}) WITH ({options})"));
    let target = Target::of(&Definitions::parse(&[sql], "".as_ref()).unwrap().tables[0], Zone::UTC);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    let layout = Arc::new(Layout::of_file(file.path(), &target)?);
    let (mut source, mut decoder) =
        (Source::open(file.path(), &layout)?, Decoder::new(&target, &layout, 0));
    let mut buffer = Vec::new();
    while let Some(piece) = source.next(&mut buffer)? {
        visit(decoder.decode(&piece, &buffer)?);
    }
    Ok(())
}

/// The first two columns of each row, and the rejects.
fn decode(options: &str, content: &[u8]) -> Result<(Vec<Row>, Vec<Reject>), Error> {
    let (mut rows, mut rejects) = (Vec::new(), Vec::new());
    decode_with(options, content, |decoded| {
        assert!(decoded.columns.iter().all(|column| column.len() == decoded.rows()));
        for extra in decoded.extra.as_string::<i32>().iter().flatten() {
            assert!(serde_json::from_str::<serde::de::IgnoredAny>(extra).is_ok(), "{extra}");
        }
        let texts = decoded.columns[1].as_string::<i32>().iter().map(|text| text.map(String::from));
        rows.extend(decoded.columns[0].as_primitive::<Int64Type>().iter().zip(texts));
        rejects.extend(decoded.into_rejects());
    })?;
    Ok((rows, rejects))
}

fn random_text(random: &mut StdRng) -> String {
    let pieces = [
        "plain text ",
        "\"",
        "\\",
        ",",
        ";",
        "\n",
        "\r\n",
        "\t",
        "é",
        "🤔",
        "{",
        "}",
        "]",
        "\u{1}",
        "0",
    ];
    (0..random.random_range(0..12)).map(|_| *pieces.choose(random).unwrap()).collect()
}

fn random_rows(count: usize, seed: u64) -> Vec<Row> {
    let random = &mut StdRng::seed_from_u64(seed);
    let row = |_| {
        let number = random.random::<i64>() >> random.random_range(0..64);
        (Some(number), random.random_bool(0.9).then(|| random_text(random)))
    };
    (0..count).map(row).collect()
}

/// Changes, drops or repeats a few bytes.
fn damage(line: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut line = line.to_vec();
    for _ in 0..random.random_range(0..3) {
        let at = random.random_range(0..line.len());
        match random.random_range(0..4) {
            0 => line[at] = *b"\"\\{}[],:0-e. ux\xff\xc3<".choose(random).unwrap(),
            1 if line.len() > 1 => drop(line.remove(at)),
            2 => line.insert(at, line[at]),
            _ => line.truncate(at + 1),
        }
    }
    line
}

#[test]
fn json_in_any_layout_gives_the_rows_that_were_written() {
    let rows = random_rows(30_000, 1);
    let object = |(n, s): &Row| match n.unwrap_or(0) % 3 {
        0 => json!({"n": n, "s": s}),
        1 => json!({"other": {"s": [s]}, "s": s, "N": n}),
        _ => json!({"s": s, "o": {"a": [1.5], "b": s}, "n": n}),
    };
    let objects: Vec<Value> = rows.iter().map(object).collect();
    let lines = objects.iter().map(|it| format!("{it}\n")).collect();
    let pretty = objects.iter().map(|it| format!("{it:#}\n")).collect();
    for content in [lines, pretty, json!(objects).to_string(), format!("{:#}", json!(objects))] {
        assert!(content.len() > 1 << 20);
        assert!(
            decode("format = 'json'", content.as_bytes()).unwrap() == (rows.clone(), Vec::new())
        );
    }
}

#[test]
fn a_damaged_json_line_is_rejected_exactly_when_another_parser_refuses_it() {
    let random = &mut StdRng::seed_from_u64(2);
    let mut lines = vec![b"{}".to_vec()];
    for (n, s) in random_rows(30_000, 3) {
        lines.push(damage(
            json!({"s": s, "x": [n, {"y": -1.5e3, "z": null}, true]}).to_string().as_bytes(),
            random,
        ));
    }
    let (rows, rejects) = decode("format = 'json'", &lines.join(&b'\n')).unwrap();
    let (mut rows, mut rejects) = (rows.into_iter(), rejects.into_iter());
    for (line, number) in lines.iter().zip(1..).filter(|(line, _)| !line.trim_ascii().is_empty()) {
        let context = String::from_utf8_lossy(line);
        match serde_json::from_slice::<Value>(line) {
            Ok(Value::Object(object)) => {
                let (_, text) = rows.next().unwrap();
                if let Some(Value::String(expected)) = object.get("s") {
                    assert_eq!(text.as_ref(), Some(expected), "{context}");
                }
            }
            // A number too large for a double is still JSON.
            Err(error) if error.to_string().starts_with("number out of range") => {
                let was_rejected = rejects.as_slice().first().is_some_and(|it| it.line == number);
                assert!(if was_rejected {
                    rejects.next().is_some()
                } else {
                    rows.next().is_some()
                });
            }
            _ => {
                let reject = rejects.next().unwrap();
                assert_eq!(
                    (reject.line, reject.raw.as_slice()),
                    (number, line.trim_ascii_start()),
                    "{context}"
                );
            }
        }
    }
    assert_eq!((rows.next(), rejects.next()), (None, None));
}

#[test]
fn csv_with_quoted_newlines_gives_the_rows_that_were_written() {
    let rows = random_rows(60_000, 4);
    for (delimiter, newline) in [(",", "\n"), (";", "\r\n")] {
        let line = |(n, s): &Row| {
            let text = s.as_ref().map(|text| format!("\"{}\"", text.replace('"', "\"\"")));
            format!("{}{delimiter}{}{newline}", text.unwrap_or_default(), n.unwrap())
        };
        let content =
            format!("s{delimiter}n{newline}{}", rows.iter().map(line).collect::<String>());
        assert!(content.len() > 1 << 20);
        assert!(
            decode("format = 'csv'", content.as_bytes()).unwrap() == (rows.clone(), Vec::new())
        );
    }
}

#[test]
fn every_damaged_line_is_a_row_or_a_reject() {
    let samples = [
        (
            "format = 'json'",
            r#"{"n":12,"o":{"a":[1.5,2e3],"t":"2024-03-01T12:00:00.5+01:00","u":[{}]},"d":"1.25","j":[{"k":"\u00e9"}]}"#,
        ),
        ("format = 'csv', header = false", r#"12,x,,1.25,1709294400,[1],2.5"#),
        (
            r#"log_format = '$n [$ts] "$request" "$s" $d'"#,
            r#"12 [01/Mar/2024:12:00:00 +0000] "GET / HTTP/1.1" "a\x22\"b" 1.25"#,
        ),
        ("format = 'syslog'", r#"<34>1 2024-03-01T12:00:00Z h su 1 ID47 [x a="b\]"] hello"#),
        ("format = 'syslog'", "Mar  1 12:00:00 h sshd[12]: hello"),
    ];
    let random = &mut StdRng::seed_from_u64(5);
    for (options, sample) in samples {
        let mut lines = vec![sample.as_bytes().to_vec(); 60];
        lines.extend((0..20_000).map(|_| damage(sample.as_bytes(), random)));
        // In CSV two stray quotes make one record of many lines, and commas alone make none.
        let is_one_record = |line: &Vec<u8>| !(options.contains("csv") && line.contains(&b'"'));
        lines.retain(|line| is_one_record(line) && !line.iter().all(|byte| b" ,".contains(byte)));
        let (rows, rejects) = decode(options, &lines.join(&b'\n')).unwrap();
        assert_eq!(rows.len() + rejects.len(), lines.len(), "{options}");
        assert!(rows.len() > 5000 && rejects.len() > 1000, "{options}");
    }
}

#[test]
fn doubles_are_rounded_as_the_standard_library_rounds_them() {
    let random = &mut StdRng::seed_from_u64(6);
    let mut digits = |most| {
        (0..random.random_range(1..most))
            .map(|_| char::from(random.random_range(b'0'..=b'9')))
            .collect::<String>()
    };
    let numbers: Vec<String> = (0..20_000)
        .map(|nth| format!("{}.{}{}", digits(10), digits(10), ["", "", "e-7"][nth % 3]))
        .collect();
    let content: String = numbers.iter().map(|number| format!("{{\"f\":{number}}}\n")).collect();
    let mut doubles = Vec::new();
    decode_with("format = 'json'", content.as_bytes(), |decoded| {
        doubles.extend_from_slice(decoded.columns[6].as_primitive::<Float64Type>().values());
    })
    .unwrap();
    assert!(doubles == numbers.iter().map(|number| number.parse().unwrap()).collect::<Vec<f64>>());
}

#[test]
fn deep_nesting_is_rejected_without_harming_its_neighbours() {
    let content = format!("{{\"n\":1}}\n{{\"j\":{}}}\n{{\"n\":2}}\n", "[".repeat(1_000_000));
    let (rows, rejects) = decode("format = 'json'", content.as_bytes()).unwrap();
    assert_eq!(rows, [(Some(1), None), (Some(2), None)]);
    assert_eq!(rejects[0].reason, "JSON nested deeper than the limit of 128");
}
