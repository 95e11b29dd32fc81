//! Counts the bytes that a job's ranks send each other. A total falls if an interface goes or is reset.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Returns the bytes sent on every interface of a process's network namespace.
///
/// Loopback is included, since ranks in one pod talk over it.
pub fn network_bytes(procfs: &Path, pid: u32) -> Option<f64> {
    let table = fs::read(procfs.join(format!("{pid}/net/dev"))).ok()?;
    bytes_sent(&String::from_utf8_lossy(&table))
}

/// Sums the bytes sent in `/proc/net/dev`. Each row has an interface's name, a colon, eight counts of what it received,
/// and then the bytes that it sent.
fn bytes_sent(table: &str) -> Option<f64> {
    let sent = |row: &str| row.split_once(':')?.1.split_whitespace().nth(8)?.parse::<u64>().ok();
    table.lines().filter_map(sent).map(|bytes| bytes as f64).reduce(|sum, bytes| sum + bytes)
}

/// Returns the bytes sent on all of the node's RDMA ports, or `None` if no port counts them.
pub fn rdma_bytes(sysfs: &Path) -> Option<f64> {
    let ports = children(sysfs.join("class/infiniband")).flat_map(|device| children(device.join("ports")));
    ports.filter_map(|port| port_bytes(&port)).reduce(|sum, bytes| sum + bytes)
}

/// Returns the bytes sent on a port. InfiniBand and RoCE count in words of four bytes. EFA has only its
/// own counter, in bytes.
fn port_bytes(port: &Path) -> Option<f64> {
    let count = |name| Some(fs::read_to_string(port.join(name)).ok()?.trim().parse::<u64>().ok()? as f64);
    count("counters/port_xmit_data").map(|words| words * 4.0).or_else(|| count("hw_counters/tx_bytes"))
}

fn children(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    fn write(path: PathBuf, text: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn sums_the_bytes_sent_on_every_interface() {
        let procfs = tempfile::tempdir().unwrap();
        let table = "Inter-|   Receive |  Transmit\n face |bytes packets|bytes packets\n    \
            lo: 700 7 0 0 0 0 0 0 700 7 0 0 0 0 0 0\n  eth0:123456789012 9 0 0 0 0 0 0 5000000000 4 0 0 0 0 0 0\n";
        write(procfs.path().join("7/net/dev"), table);
        assert_eq!([7, 8].map(|pid| network_bytes(procfs.path(), pid)), [Some(5_000_000_700.0), None]);
    }

    #[test]
    fn sees_this_process_send_over_loopback() {
        let sent = || network_bytes("/proc".as_ref(), std::process::id()).unwrap();
        let before = sent();
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.send_to(&[0; 8000], socket.local_addr().unwrap()).unwrap();
        assert!(sent() - before >= 8000.0);
    }

    #[test]
    fn sums_rdma_ports_in_bytes() {
        let sysfs = tempfile::tempdir().unwrap();
        assert_eq!(rdma_bytes(sysfs.path()), None);
        let devices = sysfs.path().join("class/infiniband");
        write(devices.join("mlx5_9/ports/1/counters/port_xmit_data"), "N/A (no PMA)\n");
        assert_eq!(rdma_bytes(sysfs.path()), None);
        write(devices.join("mlx5_0/ports/1/counters/port_xmit_data"), "1000\n");
        write(devices.join("mlx5_0/ports/2/counters/port_xmit_data"), "100\n");
        write(devices.join("mlx5_0/ports/2/hw_counters/tx_bytes"), "400\n");
        write(devices.join("rdmap16s27/ports/1/hw_counters/tx_bytes"), "7\n");
        assert_eq!(rdma_bytes(sysfs.path()), Some(4407.0));
    }
}
