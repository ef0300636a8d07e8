// The choices among cards and addresses, which need no card.
#include "verbs/cards.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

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

TEST(Cards, NcclsVariablesAreTheDefaults) {
  const auto wanted = [](const char* list) {
    ::setenv("NCCL_IB_HCA", list, 1);
    std::string found;
    for (const auto& [name, port] : {std::pair("m_1", 1), {"m_1", 2}, {"m_10", 1}, {"x", 1}})
      found += is_wanted(name, 0) && is_wanted(name, port) ? "y" : "n";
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
    return number_in("VICEROY_RDMA_TC", "NCCL_IB_TC", 255);
  };
  EXPECT_EQ(traffic_class("NCCL_IB_TC", "-1"), std::nullopt);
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
