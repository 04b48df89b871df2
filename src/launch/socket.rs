//! A socket that gives up on a peer that has stopped.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The wait is added up from slices. So time in which this process was stopped too, as by Ctrl-Z, does not count.
const SLICE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Socket {
    stream: Arc<UnixStream>,
    patience: Duration,
}

impl Socket {
    pub fn new(stream: UnixStream, patience: Duration) -> io::Result<Self> {
        stream.set_read_timeout(Some(SLICE))?;
        stream.set_write_timeout(Some(SLICE))?;
        Ok(Self { stream: stream.into(), patience })
    }

    /// Ends the connection, even if a forked child still has it open.
    pub fn hang_up(&self) {
        _ = self.stream.shutdown(Shutdown::Both);
    }

    fn patiently(&self, mut action: impl FnMut(&UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        let mut waited = Duration::ZERO;
        while waited < self.patience {
            let start = Instant::now();
            match action(&self.stream) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    waited += start.elapsed().min(2 * SLICE);
                }
                outcome => return outcome,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.patiently(|mut stream| stream.read(buffer))
    }
}

impl Write for Socket {
    /// The standard library sends without SIGPIPE, which would kill a script that has restored its default.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
