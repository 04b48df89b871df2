//! Learns the status with which this process exits. Python tells its `atexit` functions nothing of it.
#![allow(unsafe_code)]

/// Calls `action` with the status when the process calls `exit`, which is after Python has ended.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub fn with_exit_status(action: impl FnOnce(i32) + Send + 'static) {
    use std::ffi::{c_int, c_void};

    type Action = Box<dyn FnOnce(i32) + Send>;

    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    extern "C" fn call(status: c_int, action: *mut c_void) {
        // SAFETY: the pointer is the box below, and glibc calls each function that is registered once.
        let action = unsafe { Box::from_raw(action.cast::<Action>()) };
        action(status);
    }

    // A child that is forked from here on inherits the registration, and must not speak for its parent.
    let process = std::process::id();
    let action: Action = Box::new(move |status| {
        if std::process::id() == process {
            action(status);
        }
    });
    // SAFETY: `call` has the signature that glibc expects, and Python never unloads an extension module.
    unsafe { on_exit(call, Box::into_raw(Box::new(action)).cast()) };
}

/// Other C libraries do not tell the status, so there the command's own exit code has to do.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn with_exit_status(action: impl FnOnce(i32) + Send + 'static) {
    action(0);
}
