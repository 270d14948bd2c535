//! Tunes glibc's allocator for the broker's process.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub(super) fn tune() {
    // By default glibc gives freed blocks of 128 KiB or more back to the kernel, so the next large
    // payload faults in every page, which halves the rate of 64 KiB messages. Blocks over 512 KiB
    // still use mmap, so that a growing table leaves no hole in the heap.
    let thresholds = [(libc::M_TRIM_THRESHOLD, 8 << 20), (libc::M_MMAP_THRESHOLD, 512 << 10)];
    // Each thread's arena reserves 64 MiB of address space, which would use up `ulimit -v`.
    let is_limited = rlimit::Resource::AS.get_soft().is_ok_and(|limit| limit != rlimit::INFINITY);
    for (parameter, value) in
        thresholds.into_iter().chain(is_limited.then_some((libc::M_ARENA_MAX, 1)))
    {
        // SAFETY: It takes two integers, and is called before any other thread exists.
        unsafe { libc::mallopt(parameter, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(super) fn tune() {}
