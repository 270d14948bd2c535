//! An in-memory disk that fails in every way a real one may, and identically for the same seed.

mod inode;
mod names;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use fastrand::Rng;
use parking_lot::Mutex;

use self::inode::Inode;
use self::names::Names;
use super::{Disk, File, Mapping};

/// One process's view of a simulated disk. Clones belong to the same process.
///
/// ```
/// use segment_store::disk::SimDisk;
/// use segment_store::{Options, Store};
///
/// let disk = SimDisk::new(7);
/// let store = Store::open_on(disk.clone(), "data", Options::default())?;
/// store.topic("readings").offer("21.5")?;
///
/// let store = Store::open_on(disk.cut_power(), "data", Options::default())?;
/// assert_eq!(store.topics(), ["readings"]);
/// # Ok::<(), segment_store::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
pub struct SimDisk {
    #[debug(skip)]
    machine: Arc<Mutex<Machine>>,
    process: u64,
}

/// What happens to one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It fails. A write is left half done, and a sync forgets what it had to write, as on Linux.
    Error,
    /// The process stops there: this operation and every later one fail.
    Halt,
}

#[derive(Default)]
struct Machine {
    rng: Rng,
    /// The newest process. All earlier ones have stopped.
    process: u64,
    is_halted: bool,
    operations: u64,
    faults: BTreeMap<u64, Fault>,
    capacity_bytes: u64,
    size_bytes: Option<u64>,
    written_bytes: u64,
    dirs: BTreeSet<PathBuf>,
    names: Names,
    locks: BTreeMap<PathBuf, Weak<()>>,
}

type SharedInode = Arc<Mutex<Inode>>;

/// An open file, or a mapping of the first `mapped_bytes` of it.
struct SimFile {
    disk: SimDisk,
    inode: SharedInode,
    mapped_bytes: usize,
}

impl SimDisk {
    /// An empty disk of unlimited size.
    pub fn new(seed: u64) -> Self {
        let rng = Rng::with_seed(seed);
        let machine = Machine { rng, capacity_bytes: u64::MAX, ..Machine::default() };
        Self { machine: Arc::new(Mutex::new(machine)), process: 0 }
    }

    /// How many operations all processes have tried. Reads through a mapping do not count, nor
    /// does measuring the free space.
    pub fn operations(&self) -> u64 {
        self.machine.lock().operations
    }

    /// Lets `operations` more operations succeed, and applies `fault` to the next.
    pub fn fail_after(&self, operations: u64, fault: Fault) {
        let machine = &mut *self.machine.lock();
        machine.faults.insert(machine.operations + operations, fault);
    }

    /// The sum of the lengths of all files.
    pub fn used_bytes(&self) -> u64 {
        self.machine.lock().names.used_bytes()
    }

    /// The length of one file, or 0 if it is missing. Looking does not count as an operation.
    pub fn file_bytes(&self, path: &Path) -> u64 {
        self.machine.lock().names.get(path).map_or(0, |inode| inode.lock().len_bytes())
    }

    /// Limits the total size of all files. Growth past it gives [`io::ErrorKind::StorageFull`].
    pub fn set_capacity(&self, capacity_bytes: u64) {
        self.machine.lock().capacity_bytes = capacity_bytes;
    }

    /// Sets the file system's reported size, and its capacity. A lower
    /// [capacity](Self::set_capacity) then simulates other programs' files.
    pub fn set_size(&self, size_bytes: u64) {
        let machine = &mut *self.machine.lock();
        (machine.size_bytes, machine.capacity_bytes) = (Some(size_bytes), size_bytes);
    }

    /// How many bytes all processes have written.
    pub fn written_bytes(&self) -> u64 {
        self.machine.lock().written_bytes
    }

    /// Makes reads of the page that holds this byte fail, until the byte is written again.
    pub fn spoil_sector(&self, path: &Path, position: u64) -> io::Result<()> {
        self.machine.lock().names.get(path)?.lock().spoil(position as usize);
        Ok(())
    }

    /// Ends the running process and the faults planned for it, and returns the next process.
    ///
    /// What was not synced can still be read, and still be lost.
    #[must_use]
    pub fn kill(&self) -> Self {
        let machine = &mut *self.machine.lock();
        machine.process += 1;
        machine.is_halted = false;
        machine.faults.clear();
        machine.locks.clear();
        Self { machine: Arc::clone(&self.machine), process: machine.process }
    }

    /// Like [`SimDisk::kill`], but each unsynced write is kept, lost or torn, and each unsynced
    /// change to a folder kept or lost, regardless of their order.
    #[must_use]
    pub fn cut_power(&self) -> Self {
        let next = self.kill();
        let machine = &mut *self.machine.lock();
        machine.names.cut_power(&mut machine.rng);
        next
    }

    fn run<T>(&self, operation: impl FnOnce(&mut Machine) -> io::Result<T>) -> io::Result<T> {
        self.run_or(operation, |_| {})
    }

    /// Counts an operation and runs it, or `on_error` in its place if it is to fail.
    fn run_or<T>(
        &self,
        operation: impl FnOnce(&mut Machine) -> io::Result<T>,
        on_error: impl FnOnce(&mut Machine),
    ) -> io::Result<T> {
        let machine = &mut *self.machine.lock();
        if machine.is_halted || machine.process != self.process {
            return Err(io::Error::other("the simulated process has stopped"));
        }
        let fault = machine.faults.remove(&machine.operations);
        machine.operations += 1;
        match fault {
            None => return operation(machine),
            Some(Fault::Error) => on_error(machine),
            Some(Fault::Halt) => machine.is_halted = true,
        }
        Err(io::Error::other("a simulated fault"))
    }

    fn file(&self, inode: SharedInode, mapped_bytes: usize) -> Box<SimFile> {
        Box::new(SimFile { disk: self.clone(), inode, mapped_bytes })
    }
}

impl Machine {
    fn check_dir(&self, dir: Option<&Path>) -> io::Result<()> {
        let exists = dir.is_some_and(|dir| self.dirs.contains(dir));
        if exists { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    fn check_room(&self, inode: &SharedInode, end: u64) -> io::Result<()> {
        let growth = end.saturating_sub(inode.lock().len_bytes());
        let fits = growth == 0 || self.names.used_bytes() + growth <= self.capacity_bytes;
        if fits { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }
}

impl Disk for SimDisk {
    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.run(|machine| {
            machine.dirs.insert(dir.into());
            Ok(())
        })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        self.run(|machine| machine.check_dir(Some(dir)).map(|()| machine.names.list(dir)))
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.run(|machine| machine.check_dir(Some(dir)).map(|()| machine.names.sync(dir)))
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        self.run(|machine| {
            if machine.locks.get(path).is_some_and(|lock| lock.strong_count() > 0) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let lock = Arc::new(());
            machine.locks.insert(path.into(), Arc::downgrade(&lock));
            Ok(Box::new(lock) as _)
        })
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.run(|machine| {
            machine.check_dir(path.parent())?;
            let inode = machine.names.get(path).unwrap_or_else(|_| machine.names.add(path));
            inode.lock().set_len(0);
            Ok(self.file(inode, 0) as _)
        })
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.run(|machine| Ok(self.file(machine.names.get(path)?, 0) as _))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.run(|machine| machine.names.unlink(from, Some(to)))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.run(|machine| machine.names.unlink(path, None))
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        let machine = self.machine.lock();
        Ok(machine.capacity_bytes.saturating_sub(machine.names.used_bytes()))
    }

    fn size_bytes(&self, _: &Path) -> io::Result<Option<u64>> {
        Ok(self.machine.lock().size_bytes)
    }

    fn random(&self) -> io::Result<u64> {
        Ok(self.machine.lock().rng.u64(..))
    }
}

impl File for SimFile {
    fn len_bytes(&self) -> io::Result<u64> {
        self.disk.run(|_| Ok(self.inode.lock().len_bytes()))
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        self.disk.run(|_| self.inode.lock().read(buffer, position as usize))
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let write = |machine: &mut Machine, bytes: &[u8]| {
            machine.check_room(&self.inode, position + bytes.len() as u64)?;
            self.inode.lock().write(bytes, position as usize);
            machine.written_bytes += bytes.len() as u64;
            Ok(())
        };
        self.disk.run_or(
            |machine| write(machine, bytes),
            |machine| {
                let done = machine.rng.usize(..=bytes.len());
                let _ = write(machine, &bytes[..done]);
            },
        )
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        self.disk.run(|machine| {
            machine.check_room(&self.inode, range.end)?;
            self.inode.lock().set_len(range.end as usize);
            Ok(())
        })
    }

    fn truncate(&self, len_bytes: u64) -> io::Result<()> {
        self.disk.run(|_| {
            self.inode.lock().set_len(len_bytes as usize);
            Ok(())
        })
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.run_or(
            |_| {
                self.inode.lock().sync();
                Ok(())
            },
            |machine| self.inode.lock().fail_sync(&mut machine.rng),
        )
    }

    fn map(&self, len_bytes: u64) -> io::Result<Box<dyn Mapping>> {
        self.disk.run(|_| Ok(self.disk.file(Arc::clone(&self.inode), len_bytes as usize) as _))
    }
}

impl Mapping for SimFile {
    /// Panics where a real mapping would raise a signal.
    fn get(&self, range: Range<usize>) -> Option<Cow<'_, [u8]>> {
        let mut bytes = (range.end <= self.mapped_bytes).then(|| vec![0; range.len()])?;
        self.inode.lock().read(&mut bytes, range.start).expect("mapped bytes can be read");
        Some(bytes.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_power_cut_tears_the_file_but_not_a_mapping_from_before() {
        let (path, written) = (Path::new("data/file"), [7; 4096]);
        let is_torn = |seed| {
            let disk = SimDisk::new(seed);
            disk.create_dir("data".as_ref()).unwrap();
            let file = disk.create(path).unwrap();
            disk.sync_dir("data".as_ref()).unwrap();
            file.write_at(&written, 0).unwrap();
            let mapping = file.map(4096).unwrap();
            let next = disk.cut_power();
            assert_eq!(mapping.get(0..4096).as_deref(), Some(&written[..]));
            next.file_bytes(path) < 4096
        };
        assert!(Vec::from_iter((0..20).map(is_torn)).contains(&true));
    }
}
