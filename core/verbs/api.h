// What we declare of libibverbs, under its own member names. tests/headers checks it against the real header.
// A struct that the library allocates is declared only as far as it is used.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <system_error>

#include "base/library.h"

namespace viceroy::verbs {

inline constexpr unsigned kLocalWrite = 1;
inline constexpr unsigned kRemoteWrite = 2;
inline constexpr unsigned kRemoteRead = 4;
inline constexpr unsigned kRemoteAtomic = 8;
inline constexpr unsigned kRelaxedOrdering = 1 << 20;
inline constexpr int kPortActive = 4;
inline constexpr int kLinkEthernet = 2;
inline constexpr int kPortNeedsRouteHeader = 1;
inline constexpr int kReliableConnection = 2;

enum class Opcode : int { kWrite = 0, kRead = 4, kCompareSwap = 5, kFetchAdd = 6 };
enum class State : int { kInit = 1, kReceiving = 2, kSending = 3 };
// The attributes that must be given on the way to each state.
inline constexpr int kToInit = 0x39;
inline constexpr int kToReceiving = 0x129181;
inline constexpr int kToSending = 0x12E01;

struct alignas(8) Gid {
  std::array<std::uint8_t, 16> raw;
};

struct DeviceAttributes {
  char before[80];
  std::uint64_t max_mr_size;
  char more[56];
  int max_qp_rd_atom;
  int between[2];
  int max_qp_init_rd_atom;
  int max_ee_init_rd_atom;
  int atomic_cap;
  char after[59];
  std::uint8_t phys_port_cnt;
  std::uint32_t padding;
};

struct PortAttributes {
  int state;
  int max_mtu;
  int active_mtu;
  int gid_tbl_len;
  std::uint32_t port_cap_flags;
  std::uint32_t max_msg_sz;
  char between[10];
  std::uint16_t lid;
  char more[10];
  std::uint8_t link_layer;
  std::uint8_t flags;
  char after[80];  // Spare room, since the real struct has grown between releases.
};

struct Piece {
  std::uint64_t addr;
  std::uint32_t length;
  std::uint32_t lkey;
};

struct Work {
  std::uint64_t wr_id;
  Work* next;
  Piece* sg_list;
  int num_sge;
  Opcode opcode;
  unsigned send_flags;
  std::uint32_t imm_data;
  union {
    struct {
      std::uint64_t remote_addr;
      std::uint32_t rkey;
    } rdma;
    struct {
      std::uint64_t remote_addr;
      std::uint64_t compare_add;
      std::uint64_t swap;
      std::uint32_t rkey;
    } atomic;
  } wr;
  char after[56];
};

struct WorkDone {
  std::uint64_t wr_id;
  int status;
  char after[36];
};

struct Cq;
struct Qp;

struct Context {
  void* device;
  struct {
    void* before[11];
    int (*poll_cq)(Cq*, int, WorkDone*);
    int (*req_notify_cq)(Cq*, int);
    void* between[12];
    int (*post_send)(Qp*, Work*, Work**);
  } ops;
};

struct Channel {
  Context* context;
  int fd;
};

struct Mr {
  void* before[4];
  std::uint32_t handle;
  std::uint32_t lkey;
  std::uint32_t rkey;
};

struct Qp {
  Context* context;
  void* between[5];
  std::uint32_t handle;
  std::uint32_t qp_num;
};

struct Capacity {
  std::uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
};

struct QpPlan {
  void* qp_context;
  Cq* send_cq;
  Cq* recv_cq;
  void* srq;
  Capacity cap;
  int qp_type;
  int sq_sig_all;
};

struct Destination {
  struct {
    Gid dgid;
    std::uint32_t flow_label;
    std::uint8_t sgid_index, hop_limit, traffic_class;
  } grh;
  std::uint16_t dlid;
  std::uint8_t sl, src_path_bits, static_rate, is_global, port_num;
};

struct QpAttributes {
  State qp_state;
  int cur_qp_state, path_mtu, path_mig_state;
  std::uint32_t qkey, rq_psn, sq_psn, dest_qp_num;
  unsigned qp_access_flags;
  Capacity cap;
  Destination ah_attr, alt_ah_attr;
  std::uint16_t pkey_index, alt_pkey_index;
  std::uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num;
  std::uint8_t timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
  std::uint32_t rate_limit;
};

#define VICEROY_VERBS_CALLS(X)                                    \
  X(void**, ibv_get_device_list, int*)                            \
  X(void, ibv_free_device_list, void**)                           \
  X(const char*, ibv_get_device_name, void*)                      \
  X(Context*, ibv_open_device, void*)                             \
  X(int, ibv_query_device, Context*, DeviceAttributes*)           \
  X(int, ibv_query_port, Context*, std::uint8_t, PortAttributes*) \
  X(int, ibv_query_gid, Context*, std::uint8_t, int, Gid*)        \
  X(void*, ibv_alloc_pd, Context*)                                \
  X(Mr*, ibv_reg_mr, void*, void*, std::size_t, int)              \
  X(int, ibv_dereg_mr, Mr*)                                       \
  X(Channel*, ibv_create_comp_channel, Context*)                  \
  X(int, ibv_destroy_comp_channel, Channel*)                      \
  X(Cq*, ibv_create_cq, Context*, int, void*, Channel*, int)      \
  X(int, ibv_destroy_cq, Cq*)                                     \
  X(int, ibv_get_cq_event, Channel*, Cq**, void**)                \
  X(void, ibv_ack_cq_events, Cq*, unsigned)                       \
  X(Qp*, ibv_create_qp, void*, QpPlan*)                           \
  X(int, ibv_modify_qp, Qp*, QpAttributes*, int)                  \
  X(int, ibv_destroy_qp, Qp*)                                     \
  X(const char*, ibv_wc_status_str, int)

#define VICEROY_VERBS_OPTIONAL_CALLS(X)                                        \
  X(Mr*, ibv_reg_mr_iova2, void*, void*, std::size_t, std::uint64_t, unsigned) \
  X(Mr*, ibv_reg_dmabuf_mr, void*, std::uint64_t, std::size_t, std::uint64_t, int, int)

struct Api {
  VICEROY_VERBS_CALLS(VICEROY_DECLARE_CALL)
  VICEROY_VERBS_OPTIONAL_CALLS(VICEROY_DECLARE_CALL)
};

// For the calls that return an errno.
inline void check(int error, const char* what) {
  if (error != 0) throw std::system_error(error, std::generic_category(), what);
}

// Loads the library at the first call. Throws std::runtime_error if there is none.
const Api& api();

}  // namespace viceroy::verbs
