//! The table of departures by provider.
//!
//! Each row names the file that it was read from. `providers/` is in rdma-core 65, and `core/`,
//! `hw/` and `sw/` are in Linux's `drivers/infiniband/`. Only the rows of rxe and siw have been seen to hold.

use crate::Departures as D;

/// A family of devices that share a provider in rdma-core and a driver in Linux.
#[derive(Debug, PartialEq, Eq)]
pub struct Provider {
    /// The family's name.
    pub name: &'static str,
    /// The `vendor_id` that the family's devices report.
    pub vendor_id: u32,
    /// The vendor's ID on the PCI bus.
    pub pci_vendor: u16,
    /// The kernel drivers of the PCI function. A device in software has none.
    pub pci_drivers: &'static [&'static str],
    /// The departures, each group with its source.
    pub rows: &'static [(D, &'static str)],
}

macro_rules! providers {
    ($($name:literal, $vendor_id:literal, $pci_vendor:literal, $pci_drivers:expr, {
        $($source:literal: $($departure:ident)+;)*
    })*) => {
        [$(Provider {
            name: $name,
            vendor_id: $vendor_id,
            pci_vendor: $pci_vendor,
            pci_drivers: &$pci_drivers,
            rows: &[$((D::empty()$(.union(D::$departure))+, $source)),*],
        }),*]
    };
}

/// Every provider that Ferroce knows. mlx5 comes before mlx4, which has the same `vendor_id`.
pub static PROVIDERS: [Provider; 15] = providers! {
    "mlx5", 0x02c9, 0x15b3, ["mlx5_core"], {
        "hw/mlx5/qp.c": NO_SQD ATOMIC_ACCESS_NEEDS_ATOMICS;
        "providers/mlx5/qp.c": NO_ATOMIC_WRITE;
        "providers/mlx5/cq.c": DELETES_SHARED_CQES ERROR_CQE_HAS_NO_OPCODE POLL_COPIES_SMALL_RECEIVES;
        "core/verbs.c": SHARED_FLUSH_IS_LATE;
    }
    "mlx4", 0x02c9, 0x15b3, ["mlx4_core"], {
        "providers/mlx4/mlx4.c": NO_DMA_BUF NO_PARENT_DOMAINS;
        // A CQ with timestamps would lack a datagram's source LID.
        "providers/mlx4/verbs.c": NO_TIMESTAMPS;
        "providers/mlx4/cq.c": DELETES_SHARED_CQES ERROR_CQE_HAS_NO_OPCODE;
        "core/verbs.c": SHARED_FLUSH_IS_LATE;
    }
    "hfi1", 0x1175, 0x8086, ["hfi1"], {
        "providers/hfi1verbs/hfiverbs.c": NO_WINDOWS NO_REREG_MR NO_DMA_BUF NO_CQ_EX NO_TIMESTAMPS NO_QP_EX
            NO_PARENT_DOMAINS;
        "providers/hfi1verbs/verbs.c": LATE_RECEIVES_STAY;
        "sw/rdmavt/qp.c": NO_ATOMIC_WRITE NO_INLINE RESET_KEEPS_RECEIVES KEEPS_CQES;
        "sw/rdmavt/cq.c": ARMING_IGNORES_OLD_CQES;
    }
    "irdma", 0x8086, 0x8086, ["ice", "i40e", "idpf"], {
        "providers/irdma/umain.c": NO_QP_EX NO_PARENT_DOMAINS;
        "providers/irdma/uverbs.c": NO_UC NO_TIMESTAMPS NO_ATOMIC_WRITE;
        "hw/irdma/verbs.c": RESET_IS_FINAL SQD_FLUSHES IGNORES_QP_ACCESS;
    }
    "bnxt_re", 0x14e4, 0x14e4, ["bnxt_en"], {
        "providers/bnxt_re/main.c": NO_MULTICAST NO_WINDOWS NO_REREG_MR NO_CQ_EX NO_TIMESTAMPS
            NO_PARENT_DOMAINS;
        "providers/bnxt_re/verbs.c": NO_UC NO_ATOMIC_WRITE LATE_FLUSH_IS_SILENT DELETES_SHARED_CQES;
        "hw/bnxt_re/ib_verbs.c": IGNORES_QP_ACCESS;
    }
    "qedr", 0x1077, 0x1077, ["qede"], {
        "providers/qedr/qelr_main.c": NO_MULTICAST NO_WINDOWS NO_RESIZE_CQ NO_REREG_MR NO_DMA_BUF NO_CQ_EX
            NO_TIMESTAMPS NO_PARENT_DOMAINS;
        "providers/qedr/qelr_verbs.c": NO_QP_EX NO_ATOMIC_WRITE RESET_ONLY_FROM_ERROR KEEPS_CQES KEPT_CQES_DANGLE
            ERROR_CQE_HAS_NO_OPCODE;
        "hw/qedr/verbs.c": NO_UC NO_UD;
    }
    "ionic", 0x1dd8, 0x1dd8, ["ionic"], {
        "providers/ionic/ionic_verbs.c": NO_MULTICAST NO_RESIZE_CQ LATE_FLUSH_IS_SILENT;
    }
    "hns", 0x19e5, 0x19e5, ["hns3"], {
        "providers/hns/hns_roce_u.c": NO_MULTICAST NO_WINDOWS NO_RESIZE_CQ NO_DMA_BUF;
    }
    "erdma", 0x1ded, 0x1ded, ["erdma"], {
        "providers/erdma/erdma.c": NO_MULTICAST NO_WINDOWS NO_RESIZE_CQ NO_DMA_BUF;
        "providers/erdma/erdma_verbs.c": LATE_POSTS_REFUSED;
    }
    "cxgb4", 0x1425, 0x1425, ["cxgb4"], {
        "providers/cxgb4/dev.c": NO_WINDOWS NO_RESIZE_CQ NO_DMA_BUF;
        "providers/cxgb4/qp.c": LATE_POSTS_REFUSED MERGES_WRITE_AND_SEND;
    }
    "mana", 0x1414, 0x1414, ["mana"], {
        "providers/mana/mana.c": NO_MULTICAST NO_RESIZE_CQ NO_QUERY_QP;
        "providers/mana/wr.c": LATE_POSTS_REFUSED;
    }
    "vmw_pvrdma", 0x15ad, 0x15ad, ["vmw_pvrdma"], {
        "providers/vmw_pvrdma/pvrdma_main.c": NO_MULTICAST NO_WINDOWS NO_RESIZE_CQ NO_DMA_BUF;
    }
    "rxe", 0xff_ffff, 0xffff, [], {
        "providers/rxe/rxe.c": NO_REREG_MR NO_DMA_BUF NO_TIMESTAMPS NO_PARENT_DOMAINS
            LATE_RECEIVES_NEED_TRANSITION KEEPS_CQES;
        "sw/rxe/rxe_comp.c": RETRY_7_IS_UNLIMITED;
        "sw/rxe/rxe_verbs.c": ARMING_IGNORES_OLD_CQES;
    }
    "siw", 0x62_6d74, 0xffff, [], {
        "providers/siw/siw.c": NO_WINDOWS NO_RESIZE_CQ NO_REREG_MR NO_DMA_BUF NO_CQ_EX NO_QP_EX
            LATE_RECEIVES_STAY KEEPS_CQES;
        "sw/siw/siw_verbs.c": NO_IOVA LATE_SENDS_STAY IGNORES_QP_ACCESS;
        "sw/siw/siw_qp.c": NEVER_SOLICITED;
        "sw/siw/siw_qp_tx.c": OVERTAKES_READS;
        "sw/siw/siw_cm.c": FIRST_BYTES_MAY_WAIT CONNECT_BLOCKS;
    }
    // The soft NIC itself, as its C library presents it.
    "ferroce", 0x02_fe0c, 0xfe0c, ["ferroce"], {
        "docs/reference/semantics.md": ERROR_CQE_HAS_NO_OPCODE;
    }
};

impl Provider {
    /// Stands for every provider that is not in the table.
    pub const UNKNOWN: &Self =
        &Self { name: "unknown", vendor_id: 0, pci_vendor: 0xffff, pci_drivers: &[], rows: &[] };

    /// The provider of this name, in any letter case.
    pub fn named(name: &str) -> Option<&'static Self> {
        let mut all = PROVIDERS.iter().chain([Self::UNKNOWN]);
        all.find(|provider| provider.name.eq_ignore_ascii_case(name))
    }

    /// The provider of a device. sysfs gives `pci_driver`, except in some containers.
    pub(crate) fn of(pci_driver: Option<&str>, vendor_id: u32) -> &'static Self {
        let by_driver = pci_driver
            .and_then(|driver| PROVIDERS.iter().find(|known| known.pci_drivers.contains(&driver)));
        let by_vendor = || PROVIDERS.iter().find(|known| known.vendor_id == vendor_id);
        by_driver.or_else(by_vendor).unwrap_or(Self::UNKNOWN)
    }

    /// All of the provider's departures.
    pub fn departures(&self) -> D {
        self.rows.iter().map(|(departures, _)| *departures).collect()
    }
}
