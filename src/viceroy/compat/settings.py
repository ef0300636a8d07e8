"""The parts of Monarch's settings that are accepted only so that its programs run."""

import enum


class ChannelTransport(enum.Enum):
    """Monarch's names for its transports."""

    Unix = "ipc"
    TcpWithLocalhost = "tcp-localhost"
    TcpWithHostname = "tcp"
    Tls = "tls"
    Local = "local"
    Quic = "quic"
    MetaTlsWithHostname = "metatls-hostname"
    MetaTlsWithIpV6 = "metatls"
    MetaQuicWithHostname = "metaquic-hostname"
    MetaQuicWithIpV6 = "metaquic"


class Encoding(enum.Enum):
    """Monarch's names for its encodings. They steer nothing here."""

    Bincode = "bincode"
    Json = "json"
    Multipart = "multipart"


# These tune parts of Monarch that have no counterpart here. They take any value.
INTERNAL_KEYS = """
channel_net_rx_buffer_full_check_interval channel_reconnect_timeout channel_tcp_congestion
channel_tcp_keepalive_idle enable_dest_actor_reordering_buffer enable_otel_metrics enable_otel_tracing
enable_recorder_tracing enable_sqlite_tracing enable_unawaited_python_task_traceback file_log_level
force_file_log forwarder_flush_timeout get_actor_state_max_idle max_cast_dimension_size max_cast_fanout
mesh_admin_addr mesh_admin_config_dump_bridge_timeout mesh_admin_max_concurrent_resolves
mesh_admin_pyspy_bridge_timeout mesh_admin_pyspy_client_timeout mesh_admin_pyspy_max_profile_duration
mesh_admin_pyspy_timeout mesh_admin_query_child_timeout mesh_admin_resolve_actor_timeout
mesh_admin_single_host_timeout mesh_admin_tree_timeout mesh_bootstrap_enable_pdeathsig
mesh_terminate_concurrency message_ack_every_n_messages message_latency_sampling_rate message_ttl_default
monarch_log_suffix otel_metric_export_interval pending_actor_delivery_timeout proc_launcher_kind
proc_stop_max_idle process_memory_metric_interval pyspy_bin rdma_cq_poller_per_device rdma_host_odp
rdma_ibverbs_target rdma_max_nics_per_buffer rdma_min_stripe_size_kb rdma_peer_device_affinity
rdma_qp_init_timeout rdma_qps_per_cq rdma_qps_per_peer rdma_runtime_worker_threads
read_log_buffer scuba_log_enter_exit sequencer_max_locked_keys
server_heartbeat_interval small_write_threshold split_max_buffer_age split_max_buffer_size stop_grace_period
terminated_snapshot_retention tokio_worker_threads use_direct_spawn
"""
