//! Made-up readings from a ship: 21 devices of six kinds report in random order. Every value drifts
//! and is noisy to its last digit, and every message has its own time and number.

use fastrand::Rng;

use super::client::Message;

/// A field's name, usual value, the most that it moves between readings, and its decimal places.
type Field = (&'static str, f64, f64, usize);

/// Each kind's name, how many there are, and its fields.
const KINDS: [(&str, usize, &[Field]); 6] = [
    (
        "engine",
        2,
        &[
            ("rpm", 720.0, 6.0, 0),
            ("load_percent", 71.0, 2.0, 1),
            ("oil_pressure_bar", 4.2, 0.08, 2),
            ("coolant_temp_c", 82.0, 0.6, 1),
            ("exhaust_temp_c", 388.0, 5.0, 1),
            ("fuel_rate_lph", 612.0, 9.0, 1),
        ],
    ),
    (
        "generator",
        3,
        &[
            ("voltage_v", 440.0, 1.5, 1),
            ("current_a", 610.0, 25.0, 1),
            ("frequency_hz", 60.0, 0.06, 2),
            ("power_kw", 372.0, 14.0, 1),
            ("power_factor", 0.82, 0.01, 2),
        ],
    ),
    (
        "navigation",
        1,
        &[
            ("latitude", 35.10281, 0.0004, 5),
            ("longitude", 129.04035, 0.0004, 5),
            ("speed_knots", 14.2, 0.3, 1),
            ("course_deg", 212.0, 1.5, 1),
            ("heading_deg", 210.0, 1.5, 1),
            ("depth_m", 86.0, 3.0, 1),
        ],
    ),
    (
        "weather",
        1,
        &[
            ("wind_speed_ms", 9.0, 1.8, 1),
            ("wind_direction_deg", 250.0, 12.0, 0),
            ("air_temp_c", 17.0, 0.2, 1),
            ("pressure_hpa", 1012.0, 0.3, 1),
            ("humidity_percent", 74.0, 1.0, 0),
        ],
    ),
    (
        "tank",
        6,
        &[("level_percent", 63.0, 0.4, 1), ("volume_m3", 148.0, 0.9, 2), ("temp_c", 38.0, 0.3, 1)],
    ),
    (
        "reefer",
        8,
        &[
            ("supply_temp_c", -18.4, 0.3, 1),
            ("return_temp_c", -16.9, 0.3, 1),
            ("humidity_percent", 85.0, 1.5, 0),
            ("power_kw", 4.8, 0.5, 2),
        ],
    ),
];

pub(super) struct Telemetry {
    random: Rng,
    devices: Vec<Device>,
    millis: u64,
    count: u64,
}

struct Device {
    kind: &'static str,
    number: usize,
    serial: u32,
    fields: Vec<Field>,
}

impl Telemetry {
    pub(super) fn new(seed: u64) -> Self {
        let (mut random, mut devices) = (Rng::with_seed(seed), Vec::new());
        for (kind, count, fields) in KINDS {
            for number in 1..=count {
                devices.push(Device {
                    kind,
                    number,
                    serial: random.u32(..),
                    fields: fields.into(),
                });
            }
        }
        Self { random, devices, millis: 0, count: 0 }
    }
}

impl Iterator for Telemetry {
    type Item = Message;

    fn next(&mut self) -> Option<Message> {
        let Self { random, devices, millis, count } = self;
        (*millis, *count) = (*millis + random.u64(1..400), *count + 1);
        let index = random.usize(..devices.len());
        let Device { kind, number, serial, fields } = &mut devices[index];
        let values = fields.iter_mut().map(|(name, value, step, places)| {
            *value += (random.f64() * 2.0 - 1.0) * *step;
            format!("\"{name}\":{value:.places$}", places = *places)
        });
        let values = values.collect::<Vec<_>>().join(",");
        let status = if random.u8(..50) == 0 { "warning" } else { "ok" };
        let (secs, millis) = (*millis / 1000, *millis % 1000);
        let time = format!(
            "2026-03-14T{:02}:{:02}:{:02}.{millis:03}Z",
            secs / 3600,
            secs / 60 % 60,
            secs % 60
        );
        let payload = format!(
            "{{\"timestamp\":\"{time}\",\"sequence\":{count},\"device\":\"{kind}-{serial:08x}\",\
             \"status\":\"{status}\",{values}}}"
        );
        Some(Message::new(format!("ship/{kind}/{number}"), payload))
    }
}
