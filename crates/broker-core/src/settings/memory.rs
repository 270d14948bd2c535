//! How much memory this process may really use.

use std::path::Path;
use std::sync::LazyLock;

/// The least of the machine's RAM, the limits of the process's control groups, and its own resource
/// limits. It is looked up once.
pub(super) static USABLE_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits =
        [ram_bytes(), cgroup_limit(&groups, Path::new("/sys/fs/cgroup")), resource_limit()];
    // A 32-bit process can address about this much, whatever the machine has.
    let addressable_bytes = usize::MAX / 2;
    let limits = limits.into_iter().flatten().filter_map(|bytes| usize::try_from(bytes).ok());
    limits.fold(addressable_bytes, usize::min)
});

#[cfg(target_os = "linux")]
fn ram_bytes() -> Option<u64> {
    let machine = rustix::system::sysinfo();
    (u128::from(machine.totalram) * u128::from(machine.mem_unit)).try_into().ok()
}

#[cfg(not(target_os = "linux"))]
fn ram_bytes() -> Option<u64> {
    None
}

#[cfg(unix)]
fn resource_limit() -> Option<u64> {
    use rustix::process::{Resource, getrlimit};
    // The address space also holds the store's mapped files and what the allocator only reserves.
    let heap_in_address_space = getrlimit(Resource::As).current.map(|bytes| bytes / 2);
    getrlimit(Resource::Data).current.into_iter().chain(heap_in_address_space).min()
}

#[cfg(not(unix))]
fn resource_limit() -> Option<u64> {
    None
}

/// The lowest memory limit of the cgroups in `groups`, the text of `/proc/self/cgroup`, and of
/// their ancestors up to `mount`, where a container may show its own cgroup.
fn cgroup_limit(groups: &str, mount: &Path) -> Option<u64> {
    let files = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (hierarchy, names): (_, &[&str]) = match controllers {
            "" => (mount.into(), &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), &["memory.limit_in_bytes"])
            }
            _ => return None,
        };
        let folders = Path::new(group.trim_start_matches('/')).ancestors();
        let folders = folders.map(move |folder| hierarchy.join(folder));
        Some(folders.flat_map(move |folder| names.iter().map(move |name| folder.join(name))))
    });
    // A file that says "max" sets no limit.
    files.flatten().filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_a_control_group_and_its_ancestors_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("system.slice/memory.max", "5000\n"),
            ("system.slice/holdfast.service/memory.max", "max\n"),
            ("system.slice/soft.service/memory.high", "4000\n"),
            ("memory/memory.limit_in_bytes", "3000\n"),
        ] {
            let file = mount.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        for (groups, expected) in [
            ("0::/system.slice/holdfast.service\n", Some(5000)),
            ("0::/system.slice/soft.service\n", Some(4000)),
            ("5:cpu:/other\n4:memory:/docker/not-mounted-here\n", Some(3000)),
            ("0::/\n", None),
        ] {
            assert_eq!(cgroup_limit(groups, mount.path()), expected, "{groups}");
        }
    }
}
