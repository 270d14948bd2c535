//! Two trunks over a simulated link, on a paused clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use mqtt_codec::{Ack, Delivery, Packet, PacketId, Properties, Publish, Topic, Version};
use mqtt_trunk::{Budget, Control, Dialed, Error, Memory, Offer, Trunk};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

const ONE_WAY: Duration = Duration::from_millis(300);
const SLOW: u32 = 2000;
const LONG: Duration = Duration::from_secs(7200);

/// What lasts from one trunk to the next.
struct Voyage {
    memories: [Memory; 2],
    bytes: Arc<AtomicU64>,
    bytes_per_sec: u32,
    budget_bytes: Option<u64>,
}

/// Dropping it cuts the link.
struct Crossing {
    ship: Vec<DuplexStream>,
    shore: Vec<DuplexStream>,
    control: Control,
    _tasks: JoinSet<()>,
}

struct Cap(Arc<AtomicU64>, u64);

impl Budget for Cap {
    fn remaining_bytes(&self) -> u64 {
        self.1.saturating_sub(self.0.load(Relaxed))
    }

    fn is_exempt(&self, lane: usize) -> bool {
        lane == 0
    }
}

fn offer() -> Offer {
    Offer::new(["alarms", "files", "default"].map(String::from).into(), 1024.try_into().unwrap())
}

fn settings(budget: Option<Box<dyn Budget>>) -> Dialed {
    let (keep_alive, patience) = (Duration::from_secs(30), Duration::from_secs(20));
    let slowest_bytes_per_sec = 250.try_into().unwrap();
    Dialed { keep_alive, patience, slowest_bytes_per_sec, max_packet_bytes: 8 << 20, budget }
}

impl Voyage {
    fn new(bytes_per_sec: u32) -> Self {
        let memories = [(); 2].map(|()| Memory::new(64 << 20));
        Self { memories, bytes: Arc::default(), bytes_per_sec, budget_bytes: None }
    }

    async fn connect(&self) -> Crossing {
        // The buffers are large, as a socket's and a modem's are.
        let ((mut ship_end, near), (shore_end, far)) = (duplex(16 << 20), duplex(16 << 20));
        let ((near_in, near_out), (far_in, far_out), mut tasks) =
            (split(near), split(far), JoinSet::new());
        for (mut from, mut to) in [(near_in, far_out), (far_in, near_out)] {
            let (launch, mut landings) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
            let (bytes, rate) = (self.bytes.clone(), self.bytes_per_sec);
            tasks.spawn(async move {
                let (mut chunk, mut free_at) = (vec![0; rate as usize / 20], Instant::now());
                while let Ok(count @ 1..) = from.read(&mut chunk).await {
                    bytes.fetch_add(count as u64, Relaxed);
                    let is_idle = free_at + Duration::from_millis(2) < Instant::now();
                    free_at = if is_idle { Instant::now() } else { free_at };
                    free_at += Duration::from_secs(count as u64) / rate;
                    sleep_until(free_at).await;
                    let _ = launch.send((free_at + ONE_WAY, chunk[..count].to_vec()));
                }
            });
            tasks.spawn(async move {
                while let Some((at, chunk)) = landings.recv().await {
                    sleep_until(at).await;
                    let _ = to.write_all(&chunk).await;
                }
            });
        }
        let keep_alive = Duration::from_secs(30);
        let (trunk, shore) = Trunk::accepted(
            shore_end,
            &offer(),
            &self.memories[1],
            "7".into(),
            keep_alive,
            8 << 20,
        );
        tasks.spawn(async { drop(trunk.run().await) });
        let mut connack =
            vec![ship_end.read_u8().await.unwrap(), ship_end.read_u8().await.unwrap()];
        connack.resize(2 + usize::from(connack[1]), 0);
        ship_end.read_exact(&mut connack[2..]).await.unwrap();
        let connack = Packet::decode(&connack, Version::V5, 99).unwrap().unwrap().0;
        assert!(
            matches!(connack, Packet::ConnAck(connack) if Offer::is_agreed(connack.properties))
        );
        let budget = self.budget_bytes.map(|bytes| Box::new(Cap(self.bytes.clone(), bytes)) as _);
        let (trunk, ship, control) =
            Trunk::dialed(ship_end, &[], &offer(), &self.memories[0], settings(budget));
        tasks.spawn(async { drop(trunk.run().await) });
        Crossing { ship, shore, control, _tasks: tasks }
    }
}

fn encode(packet: &Packet<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(Version::V5, &mut bytes).unwrap();
    bytes
}

fn id(number: u32) -> PacketId {
    PacketId::new((number % 65_535 + 1) as u16).unwrap()
}

fn publish(topic: &str, number: u32, payload: &[u8]) -> Vec<u8> {
    let (topic, delivery) = (Topic::new(topic).ok(), Delivery::AtLeastOnce(id(number)));
    let properties = Properties::EMPTY;
    encode(&Packet::Publish(Publish {
        topic,
        delivery,
        dup: false,
        retain: false,
        properties,
        payload,
    }))
}

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}

fn readings(count: u32) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let reading = |number: u32| {
        let payload = format!("{{\"sequence\":{number},\"rpm\":{}}}", random.u32(600..9000));
        publish(&format!("ship/engine/{}", random.u8(..9)), number, payload.as_bytes())
    };
    (0..count).flat_map(reading).collect()
}

/// Writes `bytes` at one end of a lane and checks them at the other. Returns how long that took.
async fn carry(from: &mut DuplexStream, to: &mut DuplexStream, bytes: &[u8]) -> Option<Duration> {
    let (began, mut came) = (Instant::now(), vec![0; bytes.len()]);
    let both = async { tokio::try_join!(from.write_all(bytes), to.read_exact(&mut came)) };
    timeout(LONG, both).await.ok()?.ok()?;
    assert!(came == bytes, "the bytes differ");
    Some(began.elapsed())
}

/// Sends `bytes` on a lane in the background. Returns a count of those that have arrived.
fn flood(mut from: DuplexStream, mut to: DuplexStream, bytes: Vec<u8>) -> Arc<AtomicU64> {
    let (arrived, mut space) = (Arc::new(AtomicU64::new(0)), vec![0; 64 << 10]);
    tokio::spawn(async move { from.write_all(&bytes).await.and(from.read(&mut [0]).await) });
    let counter = arrived.clone();
    tokio::spawn(async move {
        while let Ok(count @ 1..) = to.read(&mut space).await {
            counter.fetch_add(count as u64, Relaxed);
        }
    });
    arrived
}

impl Crossing {
    /// The sending and the receiving end of the last lane that is left.
    fn take_lane(&mut self, is_up: bool) -> (DuplexStream, DuplexStream) {
        let (ship, shore) = (self.ship.pop().unwrap(), self.shore.pop().unwrap());
        if is_up { (ship, shore) } else { (shore, ship) }
    }
}

#[tokio::test(start_paused = true)]
async fn packets_of_any_length_arrive_as_they_were_sent() {
    let mut crossing = Voyage::new(1_000_000).connect().await;
    let ((mut from, mut to), mut random) = (crossing.take_lane(true), fastrand::Rng::with_seed(2));
    let mut bytes = Vec::new();
    for number in 65_400..65_700 {
        let length = if number % 2 == 0 {
            random.usize(980..1040)
        } else {
            random.usize(..1 << (number % 17))
        };
        let payload = if random.bool() { noise(number.into(), length) } else { vec![b'7'; length] };
        let topic = "t".repeat(if number % 7 == 0 { random.usize(1000..1040) } else { 3 });
        bytes.extend(publish(&topic, number, &payload));
    }
    carry(&mut from, &mut to, &bytes).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_alarm_passes_a_file_and_a_backlog_and_neither_of_those_starves() {
    for (bytes_per_sec, is_up) in [(SLOW, true), (SLOW, false), (16_000, true)] {
        let voyage = Voyage::new(bytes_per_sec);
        let mut crossing = voyage.connect().await;
        let (from, to) = crossing.take_lane(is_up);
        let arrived = flood(from, to, readings(100_000));
        let (from, to) = crossing.take_lane(is_up);
        flood(from, to, publish("ship/file", 0, &noise(1, 5_000_000)));
        let ((mut from, mut to), began) = (crossing.take_lane(is_up), Instant::now());
        for number in 0..80 {
            sleep(Duration::from_millis(777)).await;
            let took =
                carry(&mut from, &mut to, &publish("ship/alarm", number, b"fire")).await.unwrap();
            assert!(took < Duration::from_millis(1500), "alarm {number} took {took:?}");
        }
        let capacity = began.elapsed().as_secs_f64() * f64::from(bytes_per_sec);
        let used = voyage.bytes.load(Relaxed) as f64 / capacity;
        assert!(used > 0.9, "{used} of {bytes_per_sec} B/s");
        let arrived = arrived.load(Relaxed) as f64;
        assert!((0.4 * capacity..1.5 * capacity).contains(&arrived), "{arrived} of {capacity}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_alarm_is_as_quick_on_a_link_that_is_full_both_ways() {
    let mut crossing = Voyage::new(SLOW).connect().await;
    let arrived = [true, false].map(|is_up| {
        let (from, to) = crossing.take_lane(is_up);
        flood(
            from,
            to,
            Vec::from_iter(
                (0..1000).flat_map(|seed| publish("log", seed, &noise(seed.into(), 400))),
            ),
        )
    });
    let (mut one, mut other) = crossing.take_lane(true);
    for number in 0..80 {
        sleep(Duration::from_millis(777)).await;
        let took = carry(&mut one, &mut other, &publish("alarm", number, b"fire")).await.unwrap();
        assert!(took < Duration::from_millis(1600), "alarm {number} took {took:?}");
        std::mem::swap(&mut one, &mut other);
    }
    let [up, down] = arrived.map(|bytes| bytes.load(Relaxed));
    // Each end takes the other's queue for its own, so one gives way. It must not stop.
    assert!(up.min(down) * 5 > up.max(down), "{up} and {down} bytes");
}

#[tokio::test(start_paused = true)]
async fn a_file_crosses_a_link_that_is_cut_every_half_minute_in_little_more_than_its_size() {
    for is_up in [true, false] {
        let (voyage, file) = (Voyage::new(SLOW), publish("ship/file", 0, &noise(1, 1_000_000)));
        let mut cuts = 0;
        loop {
            let mut crossing = voyage.connect().await;
            let (mut from, mut to) = crossing.take_lane(is_up);
            if timeout(Duration::from_secs(28), carry(&mut from, &mut to, &file)).await.is_ok() {
                break;
            }
            cuts += 1;
            assert!(cuts < 25, "it makes too little progress");
        }
        let bytes = voyage.bytes.load(Relaxed);
        assert!(cuts > 15 && bytes < 1_050_000, "{bytes} bytes, with {cuts} cuts");
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_is_not_sent_again_for_a_lost_acknowledgement_nor_mixed_with_another() {
    let voyage = Voyage::new(100_000);
    let [file, other] = [1, 2].map(|seed| publish("ship/file", 0, &noise(seed, 50_000)));
    let send = async |file: &[u8]| {
        let mut crossing = voyage.connect().await;
        let (mut from, mut to) = crossing.take_lane(true);
        carry(&mut from, &mut to, file).await.is_some()
    };
    assert!(send(&file).await && send(&file).await);
    assert!(voyage.bytes.load(Relaxed) < 51_000);
    assert!(!send(&other).await, "the lane closes, to be opened again");
    assert!(send(&other).await);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_acknowledgements_take_a_few_bytes_and_pass_a_file() {
    let voyage = Voyage::new(SLOW);
    let mut crossing = voyage.connect().await;
    let (mut ship, mut shore) = crossing.take_lane(true);
    carry(&mut ship, &mut shore, &readings(1000)).await.unwrap();
    let acks =
        Vec::from_iter((0..1000).flat_map(|number| encode(&Packet::PubAck(Ack::new(id(number))))));
    sleep(Duration::from_secs(2)).await;
    let before = voyage.bytes.load(Relaxed);
    carry(&mut shore, &mut ship, &acks[..3996]).await.unwrap();
    assert!(voyage.bytes.load(Relaxed) - before < 20);
    shore.write_all(&publish("orders/file", 0, &noise(1, 1_000_000))).await.unwrap();
    assert!(carry(&mut shore, &mut ship, &acks[3996..]).await.unwrap() < Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_stops_all_but_exempt_lanes_in_either_direction() {
    for (bytes_per_sec, is_up) in
        [(SLOW, true), (SLOW, false), (5_000_000, true), (5_000_000, false)]
    {
        let voyage = Voyage { budget_bytes: Some(300_000), ..Voyage::new(bytes_per_sec) };
        let mut crossing = voyage.connect().await;
        let (from, to) = crossing.take_lane(is_up);
        flood(from, to, publish("ship/file", 0, &noise(1, 1_000_000)));
        sleep(Duration::from_secs(300)).await;
        let bytes = voyage.bytes.load(Relaxed);
        assert!((300_000..301_500).contains(&bytes), "{bytes} at {bytes_per_sec} B/s");
        let (_files, (mut from, mut to)) = (crossing.take_lane(is_up), crossing.take_lane(is_up));
        carry(&mut from, &mut to, &publish("ship/alarm", 0, b"fire")).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_payload_that_would_be_thrown_away_does_not_cross() {
    let mut crossing = Voyage::new(SLOW).connect().await;
    crossing.control.skip(2, vec!["orders/files/#".parse().unwrap()]);
    let (mut shore, mut ship) = crossing.take_lane(false);
    let sent = [("orders/files/1", 50_000), ("orders/files/2", 50), ("orders/route", 50)];
    for (number, (topic, bytes)) in (0..).zip(sent) {
        shore.write_all(&publish(topic, number, &noise(1, bytes))).await.unwrap();
        let expected = publish(topic, number, &noise(1, if number < 2 { 0 } else { bytes }));
        let mut came = vec![0; expected.len()];
        timeout(Duration::from_secs(3), ship.read_exact(&mut came)).await.unwrap().unwrap();
        assert_eq!(came, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_link_is_given_up_and_an_idle_one_is_not() {
    let (near, _far) = duplex(4096);
    let (trunk, _lanes, _) = Trunk::dialed(near, &[], &offer(), &Memory::new(1), settings(None));
    assert!(matches!(
        timeout(Duration::from_secs(25), trunk.run()).await,
        Ok(Err(Error::Silent(_)))
    ));

    let voyage = Voyage::new(SLOW);
    let mut crossing = voyage.connect().await;
    sleep(Duration::from_secs(3600)).await;
    assert!(voyage.bytes.load(Relaxed) < 400);
    let (mut from, mut to) = crossing.take_lane(false);
    carry(&mut from, &mut to, &publish("orders/route", 0, b"Busan")).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn bytes_that_are_not_a_trunk_end_it_with_an_error() {
    for seed in 0..60 {
        let (mut near, far) = duplex(1 << 20);
        let (trunk, _lanes) =
            Trunk::accepted(far, &offer(), &Memory::new(1), "7".into(), LONG, 1 << 20);
        // A frame of each kind that has contents, filled with noise.
        near.write_all(&[vec![0x78 | (seed % 3) as u8], noise(seed, 4000)].concat()).await.unwrap();
        near.shutdown().await.unwrap();
        assert!(matches!(trunk.run().await, Err(Error::Malformed(_) | Error::Closed)));
    }
}
