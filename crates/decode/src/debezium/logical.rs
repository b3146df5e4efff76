//! What an event's schema says of how its values are encoded.

use serde_json::Value;

pub(super) enum Logical {
    /// The event has no schema.
    Unknown,
    Plain,
    Json,
    Bytes,
    /// With the low byte first.
    Bits {
        length: usize,
    },
    Decimal {
        scale: i64,
    },
    /// An object of `scale` and `value`.
    AnyDecimal,
    Date,
    Time {
        per_second: i64,
    },
    Timestamp {
        per_second: i64,
    },
    /// Text with a `Z` that it does not mean.
    WallClock,
    Struct(Vec<(String, Logical)>),
    Array(Box<Logical>),
}

impl Logical {
    /// Of the rows in an event with this schema.
    pub fn of_envelope(schema: &[u8]) -> Self {
        let schema: Value = serde_json::from_slice(schema).unwrap_or_default();
        let mut parts = schema["fields"].as_array().into_iter().flatten();
        parts.find(|it| it["field"] == "after").map_or(Logical::Unknown, Logical::of)
    }

    fn of(schema: &Value) -> Self {
        let parameter =
            |name: &str| schema["parameters"][name].as_str().and_then(|it| it.parse::<i64>().ok());
        let name = schema["name"].as_str().unwrap_or_default();
        let known =
            ["io.debezium.", "org.apache.kafka.connect."].iter().any(|it| name.starts_with(it));
        let name = name.rsplit('.').next().filter(|_| known).unwrap_or_default();
        let per_second = match name.get(..4) {
            Some("Micr") => 1_000_000,
            Some("Nano") => 1_000_000_000,
            _ => 1_000,
        };
        match (name, schema["type"].as_str().unwrap_or_default()) {
            ("Json", _) => Logical::Json,
            ("Bits", _) => Logical::Bits { length: parameter("length").unwrap_or(0) as usize },
            ("Decimal", _) => Logical::Decimal { scale: parameter("scale").unwrap_or(0) },
            ("VariableScaleDecimal", _) => Logical::AnyDecimal,
            ("IsoDate" | "IsoTime" | "IsoTimestamp", _) => Logical::WallClock,
            ("Date", _) => Logical::Date,
            ("Time" | "MicroTime" | "NanoTime", _) => Logical::Time { per_second },
            ("Timestamp" | "MicroTimestamp" | "NanoTimestamp", _) => {
                Logical::Timestamp { per_second }
            }
            (_, "bytes") => Logical::Bytes,
            (_, "array") => Logical::Array(Logical::of(&schema["items"]).into()),
            (_, "struct") => {
                let field =
                    |it: &Value| (it["field"].as_str().unwrap_or_default().into(), Logical::of(it));
                Logical::Struct(
                    schema["fields"].as_array().into_iter().flatten().map(field).collect(),
                )
            }
            _ => Logical::Plain,
        }
    }

    /// The field is most likely at `place`.
    pub fn field(&self, place: usize, name: &str) -> &Logical {
        let Logical::Struct(fields) = self else { return &Logical::Unknown };
        fields
            .get(place)
            .into_iter()
            .chain(fields)
            .find(|it| it.0 == name)
            .map_or(&Logical::Unknown, |it| &it.1)
    }
}
