//! The attributes of a queue pair, to and from C.

use crate::abi::*;
use crate::{Access, Gid, GlobalRoute, Mtu, Path, Psn, QpAttributes, QpNumber, QpState};
use std::convert::identity;

impl From<&Path> for ibv_ah_attr {
    fn from(path: &Path) -> Self {
        let grh = path.global.map(|route| ibv_global_route {
            dgid: ibv_gid { raw: route.dgid.0 },
            flow_label: route.flow_label,
            sgid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        });
        Self {
            grh: grh.unwrap_or_default(),
            dlid: path.dlid,
            sl: path.service_level,
            src_path_bits: path.source_path_bits,
            static_rate: path.static_rate,
            is_global: grh.is_some().into(),
            port_num: path.port,
        }
    }
}

impl From<&ibv_ah_attr> for Path {
    fn from(path: &ibv_ah_attr) -> Self {
        let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = path.grh;
        let route =
            GlobalRoute { dgid: Gid(dgid.raw), sgid_index, traffic_class, hop_limit, flow_label };
        Self {
            port: path.port_num,
            dlid: path.dlid,
            service_level: path.sl,
            source_path_bits: path.src_path_bits,
            static_rate: path.static_rate,
            global: (path.is_global != 0).then_some(route),
        }
    }
}

macro_rules! table {
    ($($ours:ident, $theirs:ident, $bit:ident, $to_c:expr, $from_c:expr;)*) => {
        #[doc(hidden)]
        #[allow(clippy::redundant_closure_call, reason = "the table has closures")]
        impl QpAttributes {
            /// The structure, and the mask of its fields that are set.
            pub fn to_c(&self) -> (ibv_qp_attr, i32) {
                let (mut attr, mut mask) = (ibv_qp_attr::default(), 0);
                $(if let Some(value) = self.$ours {
                    (attr.$theirs, mask) = ($to_c(value), mask | $bit);
                })*
                (attr, mask)
            }

            pub fn from_c(attr: &ibv_qp_attr, mask: i32) -> Self {
                Self { $($ours: (mask & $bit != 0).then(|| $from_c(attr.$theirs)).flatten(),)* }
            }
        }
    };
}

table! {
    state, qp_state, IBV_QP_STATE, |state| state as u32, |code| Some(QpState::from_code(code));
    port, port_num, IBV_QP_PORT, identity, Some;
    pkey_index, pkey_index, IBV_QP_PKEY_INDEX, identity, Some;
    access, qp_access_flags, IBV_QP_ACCESS_FLAGS, |access: Access| access.bits(),
        |bits| Some(Access::from_bits_truncate(bits));
    qkey, qkey, IBV_QP_QKEY, identity, Some;
    path, ah_attr, IBV_QP_AV, |path: Path| (&path).into(),
        |path: ibv_ah_attr| Some((&path).into());
    path_mtu, path_mtu, IBV_QP_PATH_MTU, |mtu: Mtu| mtu.code().into(),
        |code| Mtu::from_code(code as u8);
    dest_qpn, dest_qp_num, IBV_QP_DEST_QPN, |QpNumber(number)| number, |n| Some(QpNumber(n));
    // The connection manager picks 32 random bits, of which 24 are sent.
    rq_psn, rq_psn, IBV_QP_RQ_PSN, |Psn(psn)| psn, |psn| Some(Psn(psn & Psn::MAX.0));
    sq_psn, sq_psn, IBV_QP_SQ_PSN, |Psn(psn)| psn, |psn| Some(Psn(psn & Psn::MAX.0));
    max_rd_atomic, max_rd_atomic, IBV_QP_MAX_QP_RD_ATOMIC, identity, Some;
    max_dest_rd_atomic, max_dest_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC, identity, Some;
    min_rnr_timer, min_rnr_timer, IBV_QP_MIN_RNR_TIMER, identity, Some;
    timeout, timeout, IBV_QP_TIMEOUT, identity, Some;
    retry_count, retry_cnt, IBV_QP_RETRY_CNT, identity, Some;
    rnr_retry, rnr_retry, IBV_QP_RNR_RETRY, identity, Some;
    notify_drained, en_sqd_async_notify, IBV_QP_EN_SQD_ASYNC_NOTIFY, u8::from, |on| Some(on != 0);
}
