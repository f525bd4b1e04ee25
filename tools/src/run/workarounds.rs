//! Variables that steer other libraries around faults of their own, which no truthful change to the
//! device avoids. `docs/reference/run.md` explains each variable.

use std::env;
use std::ffi::OsString;

const WORKAROUNDS: [(&str, &str); 3] = [
    // UCX 1.22's strong fence reads with a flush key that only mlx5's DEVX interface can create.
    ("UCX_FENCE_MODE", "weak"),
    // Older versions of UCX would warn that they do not know the variable above.
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
    // Open MPI 5's one-sided calls hang on libfabric's rxd. The other names are Open MPI's default.
    ("OMPI_MCA_btl_ofi_provider_exclude", "shm,sockets,tcp,udp,rstream,usnic,net,verbs;ofi_rxd"),
];

/// Returns the variables that the user has not set.
pub(super) fn variables() -> impl Iterator<Item = (&'static str, OsString)> {
    let unset = WORKAROUNDS.into_iter().filter(|(name, _)| env::var_os(name).is_none());
    unset.map(|(name, value)| (name, value.into()))
}
