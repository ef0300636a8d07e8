// The choices among cards and addresses, which need no card.
#include "verbs/cards.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <fstream>

#include "memory/rdma/rails.h"
#include "verbs/registration.h"
#include "verbs/settings.h"

namespace viceroy::verbs {
namespace {

GidEntry entry(const char* address, const char* type) {
  GidEntry made{.type = type};
  ::inet_pton(AF_INET6, address, made.gid.raw.data());
  return made;
}

TEST(Cards, PreferRoceV2OverARoutableAddress) {
  std::vector table{entry("::", ""),
                    entry("fe80::1", "IB/RoCE v1"),
                    entry("::ffff:10.0.0.1", "IB/RoCE v1"),
                    entry("fe80::1", "RoCE v2"),
                    entry("fd00::1", "RoCE v2"),
                    entry("::ffff:10.0.0.1", "RoCE v2")};
  for (; table.size() > 1; table.pop_back()) EXPECT_EQ(best_gid(table), table.size() - 1);
  EXPECT_EQ(best_gid(table), std::nullopt);
}

TEST(Cards, TheNearestSharesTheMostBridges) {
  const std::vector<std::string> places{"/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0",
                                        "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.1",
                                        "/sys/devices/pci0000:10/0000:10:02.0/0000:20:00.0",
                                        "/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0"};
  const std::string gpu = "/sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/0000:13:00.0";
  EXPECT_EQ(nearest(0b1111, gpu, places), 0b0011U);
  EXPECT_EQ(nearest(0b1100, gpu, places), 0b0100U);
  EXPECT_EQ(nearest(0b1010, "", places), 0b1010U);
}

std::string chosen(std::vector<Card> cards, const std::vector<std::string>& gpus = {}, bool named = false) {
  const std::size_t count = cards.size();
  Inventory found{.cards = std::move(cards)};
  choose_cards(found, gpus, named);
  EXPECT_EQ(found.cards.size() + found.left_out.size(), count);
  std::string names;
  for (const Card& card : found.cards) names += card.name;
  return names;
}

TEST(Cards, SlowOnesAndTheSmallerNetworkAreLeftOut) {
  const auto card = [](const char* name, bool ethernet, double rate) {
    return Card{.name = name, .ethernet = ethernet, .rate = rate};
  };
  const std::vector front_end{card("a", true, 400), card("b", true, 100), card("c", true, 400)};
  EXPECT_EQ(chosen(front_end), "ac");
  EXPECT_EQ(chosen(front_end, {}, true), "abc");
  EXPECT_EQ(chosen({card("a", false, 100), card("b", false, 100), card("c", true, 400)}), "c");
  EXPECT_EQ(chosen({card("a", false, 400), card("b", true, 400)}), "a");
  EXPECT_EQ(chosen({card("a", true, 0), card("b", true, 0)}), "ab");
}

TEST(Cards, OfTooManyThoseBesideAGpuStay) {
  std::vector<Card> cards;
  std::vector<std::string> gpus;
  for (const char name : std::string("0123456789")) {
    const std::string bridge = std::string("/sys/devices/pci") + name + "/switch/";
    cards.push_back({.name = {name}, .place = bridge + "card", .rate = 400});
    if (name != '1' && name != '6') gpus.push_back(bridge + "gpu");
  }
  EXPECT_EQ(chosen(cards, gpus), "02345789");
  EXPECT_EQ(chosen(cards), "01234567");
}

TEST(Cards, ADeadPortKeepsItsPosition) {
  // A port that is down reports 40 Gbit/s.
  const auto card = [](const char* name, const char* model, double rate, const std::string& place = "") {
    return Card{
        .name = name, .model = model, .place = place, .ethernet = true, .rate = rate, .active = rate != 40};
  };
  EXPECT_EQ(chosen({card("a", "fast", 40), card("b", "fast", 400), card("c", "fast", 400)}), "abc");
  EXPECT_EQ(chosen({card("a", "slow", 40), card("b", "slow", 100), card("c", "fast", 400)}), "c");
  EXPECT_EQ(chosen({card("a", "slow", 40), card("b", "fast", 400)}), "b");
  EXPECT_EQ(chosen({card("a", "fast", 40), card("b", "fast", 40)}), "ab");

  // Each board has a second port that was never cabled, and the link of the fourth board has failed.
  std::vector<Card> cards;
  for (const char board : std::string("01234567")) {
    const std::string slot = std::string("numa0/root/") + board;
    cards.push_back(card(std::string{board}.c_str(), "fast", board == '3' ? 40 : 400, slot + ".0"));
    cards.push_back(card(std::string{board, 'x'}.c_str(), "fast", 40, slot + ".1"));
  }
  EXPECT_EQ(chosen(cards), "01234567");
}

TEST(Cards, ArePairedByPositionUnlessNoPairHasLinks) {
  using memory::rdma::pair_cards;
  using Pairs = std::map<int, int>;
  EXPECT_EQ(pair_cards(0b111, 3, 0b10, 2), (Pairs{{0, 0}, {1, 1}}));
  EXPECT_EQ(pair_cards(0b0101, 4, 0b1010, 4), (Pairs{{0, 1}, {2, 3}}));
  EXPECT_EQ(pair_cards(0b11, 2, 0, 2), Pairs());
}

TEST(Cards, OnlyOneBehindTheGpusSwitchIsNearEnoughByDefault) {
  const std::string root = "/sys/devices/pci0000:10/", bridge = root + "0000:10:01.0/0000:11:00.0/";
  const std::string gpu = place_in_sysfs(bridge + "0000:12:00.0/0000:13:00.0", 0);
  EXPECT_EQ(distance(gpu, place_in_sysfs(bridge + "0000:12:01.0/0000:14:00.0", 0)), Distance::kSwitch);
  EXPECT_EQ(distance(gpu, place_in_sysfs(root + "0000:10:02.0/0000:20:00.0", 0)), Distance::kNumaNode);
  EXPECT_EQ(distance(gpu, place_in_sysfs("/sys/devices/pci0000:30/0000:30:00.0", 0)), Distance::kNumaNode);
  EXPECT_EQ(distance(gpu, place_in_sysfs("/sys/devices/pci0000:80/0000:80:00.0", 1)), Distance::kHost);
  EXPECT_EQ(distance(gpu, ""), Distance::kHost);
  const std::string hypervisor = "/sys/devices/LNXSYSTM:00/LNXSYBUS:00/VMBUS:00/";
  EXPECT_EQ(distance(place_in_sysfs(hypervisor + "a/pci0001:00/0001:00:00.0", 0),
                     place_in_sysfs(hypervisor + "b/pci0101:00/0101:00:00.0", 0)),
            Distance::kNumaNode);

  EXPECT_EQ(read_settings().gpu_direct_within, Distance::kSwitch);
  for (const auto& [text, level] : {std::pair("LOC", Distance::kNone),
                                    {"0", Distance::kNone},
                                    {"phb", Distance::kNumaNode},
                                    {"3", Distance::kNumaNode},
                                    {"5", Distance::kHost}}) {
    ::setenv("NCCL_NET_GDR_LEVEL", text, 1);
    EXPECT_EQ(read_settings().gpu_direct_within, level) << text;
  }
  ::setenv("NCCL_NET_GDR_LEVEL", "near", 1);
  EXPECT_THROW(read_settings(), std::runtime_error);
  ::unsetenv("NCCL_NET_GDR_LEVEL");
}

TEST(Cards, ATopologyFileGivesTheSwitchesOfAVirtualMachine) {
  auto places = places_in_topology(R"(<system version="1">
    <cpu numaid="0" arch="x86_64">
      <pci busid="ffff:ff:01.0" class="0x060400">
        <pci busid="000A:00:00.0"><gpu dev="0"><pcilink target="x"/></gpu></pci>
        <pci busid="0101:00:00.0"/>
      </pci>
      <pci busid="ffff:ff:02.0"><pci busid="0102:00:00.0"/></pci>
    </cpu>
    <cpu numaid="1"><pci busid="0103:00:00.0"/></cpu>
  </system>)");
  EXPECT_EQ(places.size(), 6U);
  EXPECT_EQ(distance(places["000a:00:00.0"], places["0101:00:00.0"]), Distance::kSwitch);
  EXPECT_EQ(distance(places["000a:00:00.0"], places["0102:00:00.0"]), Distance::kNumaNode);
  EXPECT_EQ(distance(places["000a:00:00.0"], places["0103:00:00.0"]), Distance::kHost);
  EXPECT_TRUE(places_in_topology("</pci></cpu><pci busid=\"x").empty());
}

TEST(Cards, AnAmdGpuTakesADmaBufOnlyOnAKernelThatKeepsItInPlace) {
  using enum Registration::Kind;
  using Kinds = std::vector<Registration::Kind>;
  const auto fit = has_peer_dmabuf("CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y\n");
  const auto unfit = has_peer_dmabuf("CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not set\n");
  const auto unknown = has_peer_dmabuf("");
  EXPECT_EQ(gpu_memory_kinds(true, {}, fit), (Kinds{kPeerMemory, kDmaBuf}));
  EXPECT_EQ(gpu_memory_kinds(true, {}, unknown), Kinds{kPeerMemory});
  EXPECT_EQ(gpu_memory_kinds(true, {.dmabuf = true}, unknown), (Kinds{kDmaBuf, kPeerMemory}));
  EXPECT_EQ(gpu_memory_kinds(true, {.dmabuf = true}, unfit), Kinds{kPeerMemory});
  EXPECT_EQ(gpu_memory_kinds(true, {.force_dmabuf = true}, unfit), (Kinds{kDmaBuf, kPeerMemory}));
  EXPECT_EQ(gpu_memory_kinds(false, {}, unfit), (Kinds{kDmaBuf, kPeerMemory}));
  EXPECT_EQ(gpu_memory_kinds(false, {.dmabuf = false}, fit), Kinds{kPeerMemory});
}

TEST(Cards, EveryOrderLiesInOnePieceThatTheCardTakes) {
  constexpr std::size_t kLimit = std::size_t{2} << 30, kPage = 64 << 10;
  EXPECT_EQ(Pieces(kLimit / 2, kLimit).count(), 1U);
  EXPECT_EQ(Pieces(64 * kLimit, SIZE_MAX).count(), 1U);
  for (const std::size_t size : {std::size_t{1}, kLimit - 1, kLimit, 2 * kLimit + 13}) {
    const Pieces pieces(size, kLimit);
    for (std::size_t piece = 0; piece < pieces.count(); ++piece) {
      const std::size_t start = piece * pieces.stride, last_order = start + pieces.stride - 1;
      EXPECT_LE(pieces.length(piece) + 2 * kPage, kLimit);
      EXPECT_LE(start + pieces.length(piece), size);
      EXPECT_GE(start + pieces.length(piece), std::min(size, last_order + kMostBytes));
    }
    EXPECT_EQ((size - 1) / pieces.stride, pieces.count() - 1);
  }
}

TEST(Cards, NcclsConfigurationFileCountsAfterItsVariables) {
  const std::string path = testing::TempDir() + "nccl-" + std::to_string(::getpid()) + ".conf";
  std::ofstream(path) << "#NCCL_IB_SL=9\nNCCL_IB_SL=3\nNCCL_IB_TIMEOUT=22\nNCCL_IB_RETRY_CNT=13\n";
  ::setenv("NCCL_CONF_FILE", path.c_str(), 1);
  ::setenv("NCCL_IB_TIMEOUT", "0", 1);
  const Settings read = read_settings();
  EXPECT_EQ(read.service_level, 3);
  EXPECT_EQ(read.timeout_exponent, 31);
  EXPECT_EQ(read.retries, 7);
  ::unsetenv("NCCL_CONF_FILE");
  ::unsetenv("NCCL_IB_TIMEOUT");
  std::filesystem::remove(path);
}

TEST(Cards, NcclsVariablesAreTheDefaults) {
  const auto wanted = [](const char* list) {
    ::setenv("NCCL_IB_HCA", list, 1);
    std::string found;
    for (const auto& [name, port] : {std::pair("m_1", 1), {"m_1", 2}, {"m_10", 1}, {"x", 1}})
      found += read_settings().allows(name, 0) && read_settings().allows(name, port) ? "y" : "n";
    return found;
  };
  EXPECT_EQ(wanted(""), "yyyy");
  EXPECT_EQ(wanted("m_1"), "yyyn");
  EXPECT_EQ(wanted("=m_1,x"), "yyny");
  EXPECT_EQ(wanted("=m_1:2"), "nynn");
  EXPECT_EQ(wanted("^m"), "nnny");
  EXPECT_EQ(wanted("^=m_1:2"), "ynyy");
  ::setenv("VICEROY_RDMA_CARDS", "m_1", 1);
  EXPECT_EQ(wanted("x"), "yynn");

  const auto traffic_class = [](const char* variable, const char* text) {
    ::setenv(variable, text, 1);
    return read_settings().traffic_class;
  };
  EXPECT_EQ(traffic_class("NCCL_IB_TC", "-1"), 0);
  EXPECT_EQ(traffic_class("NCCL_IB_TC", "41"), 41);
  EXPECT_THROW(traffic_class("NCCL_IB_TC", "256"), std::runtime_error);
  EXPECT_EQ(traffic_class("VICEROY_RDMA_TC", "0x10"), 16);
  for (const char* name : {"NCCL_IB_HCA", "VICEROY_RDMA_CARDS", "NCCL_IB_TC", "VICEROY_RDMA_TC"})
    ::unsetenv(name);
}

TEST(Cards, TheCacheHoldsMemoryOnlyWhileItsTokenLives) {
  std::vector<char> memory(1000);
  auto whole = keep_registered(memory.data(), memory.size(), -1);
  const auto inner = keep_registered(&memory[100], 10, -1);
  const auto found = find_cached(&memory[200], 800);
  ASSERT_NE(found, nullptr);
  EXPECT_EQ(find_cached(&memory[105], 10), found);
  EXPECT_EQ(find_cached(&memory[200], 801), nullptr);
  whole.reset();
  EXPECT_EQ(find_cached(&memory[200], 1), nullptr);
}

}  // namespace
}  // namespace viceroy::verbs
